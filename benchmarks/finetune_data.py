"""The CPU time and the memory that reading, tokenizing and packing many chats take.

python -m benchmarks.finetune_data 500000
"""

import datetime
import itertools
import resource
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.docstring_chats import write_uneven_chats
from dosa_optax.finetune.data import corpus, packing, templates
from dosa_optax.finetune.model import settings, weights
from dosa_optax.finetune.options import Options


def main(count: int) -> None:
    folder = weights.find_model(Options.model, weights=False)
    tokenizer = templates.load_tokenizer(folder)
    template = templates.Template(tokenizer, datetime.date.today())
    with tempfile.TemporaryDirectory() as scratch:
        write_uneven_chats(path := Path(scratch, "chats.jsonl"))
        lines = itertools.cycle(path.read_text().splitlines(keepends=True))
        with path.open("w") as file:
            file.writelines(itertools.islice(lines, count))
        start = time.process_time()
        data = corpus.prepare(
            Options(chats=(str(path),)), settings.read(folder), tokenizer, template
        )
    lengths = data.corpus.lengths()
    length = packing.choose_length(
        lengths, data.train, packing.shortest_row(lengths, None), None, 1
    )
    rows = packing.pack(lengths, data.train, length)
    print(
        f"{count:,} chats, {lengths.sum():,} tokens, {len(rows):,} rows of {length}: "
        f"{time.process_time() - start:.1f} s of CPU time, and "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB at the peak"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
