"""The streams of a mix back to back, and the way from their tokens to those of shards."""

import numpy as np

from tokenloom.arrays import Bools, Int64s, offsets_of
from tokenloom.corpus.stream import Stream
from tokenloom.lazy import PicklesLightly
from tokenloom.order.runs import Runs


class AddressSpace(PicklesLightly):
    def __init__(self, streams: list[Stream]) -> None:
        self.stream = Stream.join(streams)
        self.first_documents = offsets_of([stream.num_documents for stream in streams])  # of each source
        shards = self.stream.shards
        dtype = np.result_type(np.uint8, *{shard.tokens.dtype for shard in shards})
        self.dtype = dtype if dtype.kind in "iu" else np.dtype(np.int64)
        self.masked_shards: Bools = np.array([shard.has_loss_mask for shard in shards])
        self.has_loss_mask = bool(self.masked_shards.any())
        self.pair_shards: Bools = np.array([shard.holds_pairs for shard in shards])
        self.holds_pairs = bool(self.pair_shards.any())
        tokenizers = (shard.description.tokenizer for shard in shards if shard.description)
        self.pad_id: int = next((each["eos_id"] for each in tokenizers if each and each["eos_id"] is not None), 0)

    def by_document(self, runs: Runs) -> tuple[Runs, Int64s]:
        """The same runs, each within one document, and their documents."""
        return runs.cut(self.stream.document_at, self.stream.offsets)

    def by_shard(self, runs: Runs) -> tuple[Runs, Int64s]:
        """The same runs, each within one shard and counted in its tokens, and their shards' ascending places."""
        runs, places = self.stream.in_shards(runs)
        order = np.argsort(places.astype(np.min_scalar_type(len(self.stream.shards))), kind="stable")  # a radix sort
        return runs.pick(order), places[order]
