"""A recipe turns a block of records into tokenized documents. A new one is a module, its settings, and a line here."""

from collections.abc import Callable, Iterable, Iterator

from tokenloom.errors import TokenloomError
from tokenloom.lazy import listed_class
from tokenloom.recipes.base import TokenizerRecipe
from tokenloom.settings import RecordSettings, Settings
from tokenloom.settings.declare import changed_values
from tokenloom.spelling import option

# Each is loaded only when those before it do not fit, so that plain text does not wait for Jinja.
RECIPES = (
    "text:TextRecipe",
    "ids:IdsRecipe",
    "masked:SpanRecipe",
    "prompts:PairRecipe",
    "preference:PreferenceRecipe",
    "chat:ChatRecipe",
    "prompts:PromptRecipe",
    "prompts:OpenConversationRecipe",
)


def recipe_for(settings: Settings, advice: Callable[[], str] = str) -> TokenizerRecipe:
    """The recipe that takes exactly the record settings that were given. If none does, `advice` may say what would."""
    given = set(changed_values(RecordSettings, settings))
    for kind in _recipes():
        if set(kind.needs) <= given <= {*kind.needs, *kind.accepts}:
            return kind(settings)
    if named := [kind for kind in _recipes() if kind.needs and set(kind.needs) <= given]:
        nearest = min(named, key=lambda kind: len(given - {*kind.needs, *kind.accepts}))
        excess = sorted(given - {*nearest.needs, *nearest.accepts})
        raise TokenloomError(f"With {_listed(nearest.needs)}, there is no use for {_listed(excess)}. Leave that out.")
    fitting = [kind for kind in _recipes() if given & set(kind.needs)] or [kind for kind in _recipes() if kind.needs]
    ways = "".join(f"\n  {_usage(kind)}" for kind in fitting)
    raise TokenloomError(
        f"No kind of record is read with just {_listed(sorted(given))}. "
        + (advice() or f"For plain text use `text_field`, and otherwise one of:{ways}")
    )


def _recipes() -> Iterator[type[TokenizerRecipe]]:
    return (listed_class(__name__, place) for place in RECIPES)


def _listed(names: Iterable[str]) -> str:
    return " and ".join(map(option, names))


def _usage(kind: type[TokenizerRecipe]) -> str:
    return " ".join([*map(option, kind.needs), *(f"[{option(name)}]" for name in kind.accepts)])
