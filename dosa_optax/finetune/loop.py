"""Takes the steps, and evaluates and saves between them."""

import contextlib
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from dosa_optax.finetune.data import packing
from dosa_optax.finetune.data.corpus import Corpus
from dosa_optax.finetune.errors import InputError, Stopped
from dosa_optax.finetune.metrics import Metrics
from dosa_optax.finetune.model.llama import Params
from dosa_optax.finetune.plan import Plan
from dosa_optax.finetune.saving import checkpoints
from dosa_optax.finetune.saving.folder import CHECKPOINTS, EVENTS, METRICS, Folder
from dosa_optax.finetune.trainer import State, is_finite


@dataclasses.dataclass
class Loop:
    plan: Plan
    corpus: Corpus
    folder: Folder
    tokens: int = 0
    seconds: float = 0.0
    """Of the steps alone, after the first."""

    def loss_on(self, params: Params, rows: list[packing.Row]) -> float:
        trainer = self.plan.trainer
        count, length = trainer.batch_shape[0] // trainer.microbatches, trainer.row_length
        total, labels = 0.0, 0
        for start in tqdm(range(0, len(rows), count), "evaluating", leave=False, delay=2):
            batch = packing.to_arrays(self.corpus, rows[start : start + count], (count, length))
            total += float(trainer.evaluate(params, batch)) * int(batch.label_count())
            labels += int(batch.label_count())
        return total / labels

    def train(self, state: State) -> tuple[State, float]:
        """To the last step, which is saved. It consumes `state`, and returns the held-out loss."""
        folder, record = self.folder, self.folder.record
        folder.claim(CHECKPOINTS, METRICS, EVENTS)
        metrics = Metrics(folder.path / METRICS, folder.path / EVENTS, folder.done)
        with contextlib.closing(metrics):
            if not record.heldout_before:
                loss = self.loss_on(state.params, self.plan.heldout)
                record.heldout_before = {"step": folder.done, "loss": loss}
                folder.save_record()
                metrics.write(folder.done, {"heldout_loss": loss})
                print(f"step {folder.done:,}: held-out loss {loss:.4f}")
            if folder.done == self.plan.deal.steps:
                return state, self.loss_on(state.params, self.plan.heldout)
            with _deferring_signals() as signals:
                return self._steps(state, metrics, signals)

    def _steps(self, state: State, metrics: Metrics, signals: list[int]) -> tuple[State, float]:
        trainer, deal, first = self.plan.trainer, self.plan.deal, self.folder.done + 1
        options, lengths = trainer.options, self.corpus.lengths()
        rates = np.asarray(trainer.schedule(np.arange(deal.steps)))
        saved_at = time.monotonic()
        with tqdm(desc="training", initial=first - 1, total=deal.steps, mininterval=1) as bar:
            for step in range(first, deal.steps + 1):
                start, rows = time.perf_counter(), deal.at(step)
                batch = packing.to_arrays(self.corpus, rows, trainer.batch_shape)
                state, (loss, norm) = trainer.step(state, batch, step)
                figures = {"loss": float(loss)}
                figures |= {} if norm is None else {"gradient_norm": float(norm)}
                seconds = time.perf_counter() - start
                tokens = sum(int(lengths[row].sum()) for row in rows)
                if step > first:
                    self.tokens, self.seconds = self.tokens + tokens, self.seconds + seconds
                figures["learning_rate"] = float(rates[step - 1])
                figures["tokens_per_second"] = tokens / seconds
                status = f"loss {figures['loss']:.3f}, {tokens / seconds:,.0f} tokens a second"
                bar.set_postfix_str(status, refresh=False)
                bar.update()

                is_last = step == deal.steps
                if is_last or (step % options.evaluate_every == 0 and not signals):
                    figures["heldout_loss"] = self.loss_on(state.params, self.plan.heldout)
                    bar.write(f"step {step:,}: held-out loss {figures['heldout_loss']:.4f}")
                metrics.write(step, figures)
                if not math.isfinite(figures["loss"]):
                    raise self._diverged(step, f"the loss is {figures['loss']}")
                is_late = time.monotonic() - saved_at > 60 * options.checkpoint_minutes
                if is_last or is_late or signals or step % options.checkpoint_every == 0:
                    self._save(state, step, figures.get("heldout_loss"))
                    saved_at = time.monotonic()
                if signals and self.folder.done == step:
                    raise Stopped(signals[0], step)
        return state, figures["heldout_loss"]

    def _save(self, state: State, step: int, heldout: float | None) -> None:
        """A ruined model must not replace the last sound checkpoint."""
        if not is_finite(state.params):
            raise self._diverged(step, "some weights are not finite")
        loss = self.loss_on(state.params, self.plan.heldout[:1]) if heldout is None else heldout
        guessing = math.log(self.plan.trainer.model.vocabulary)
        if not loss < 2 * max(guessing, self.folder.record.heldout_before["loss"]):
            raise self._diverged(step, f"the held-out loss is {loss:.3g}")
        with self.folder.checkpointing(step) as draft:
            checkpoints.save(state, draft)

    def _diverged(self, step: int, sign: str) -> InputError:
        self.folder.record.diverged = True
        self.folder.save_record()
        rate = self.plan.trainer.options.learning_rate or 0
        return InputError(
            f"The run diverged: at step {step:,} {sign}. Repeat the command with a lower rate, "
            f"such as --learning-rate {rate / 10:g}, and it goes on from step {self.folder.done:,}."
        )


@contextlib.contextmanager
def _deferring_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are noted, so that the step ends and is saved. A second Ctrl-C is not."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    former = {x: signal.signal(x, note) for x in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield received
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)
