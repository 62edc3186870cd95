"""Weights from sizes, by temperature and under a cap on epochs."""

from tokenloom.errors import TokenloomError
from tokenloom.quantities import short_count


def reweight(sizes: list[int], temperature: float, max_epochs: float | None, budget: int | None) -> list[float] | None:
    """Shares that sum to 1, or None where the sizes themselves are the weights."""
    if not temperature > 0:
        raise TokenloomError(f"`temperature` must be above 0; got {temperature}.")
    if (max_epochs is None) != (budget is None) or budget == 0:
        raise TokenloomError("`max_epochs` and `tokens` go together: the cap depends on the length of the run.")
    caps = [1.0 if max_epochs is None or budget is None else max_epochs * size / budget for size in sizes]
    if not sum(caps) >= 1 - 1e-12:
        raise TokenloomError(
            f"{max_epochs:g} epochs of {short_count(sum(sizes))} tokens fall short of {short_count(budget or 0)}. "
            "Raise `max_epochs` or lower `tokens`."
        )
    if temperature == 1:
        return None
    shares, free = list(caps), set(range(len(sizes)))
    while free:  # what the capped ones cannot take goes to the others, who may then reach their own caps
        largest = max(sizes[n] for n in free)
        wishes = {n: (sizes[n] / largest) ** (1 / temperature) for n in free}
        scale = (1 - sum(cap for n, cap in enumerate(caps) if n not in free)) / sum(wishes.values())
        capped = {n for n in free if wishes[n] * scale > caps[n]}
        for n in free:
            shares[n] = min(wishes[n] * scale, caps[n])
        free = free - capped if capped else set()
    return [float(f"{share:.12g}") for share in shares]
