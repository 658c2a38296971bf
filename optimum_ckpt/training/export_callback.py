"""Trainer callbacks that export each checkpoint while training goes on."""

import os
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakSet

from transformers import TrainerCallback

from ..api.export import ExportOptions, Release
from ..api.merging import Contents
from ..api.options import Place
from ..api.recipe import read_recipe
from ..api.rendering import scheme_for
from ..backends.steps import list_steps, step_number
from ..core.errors import OptionError, some
from ..core.model import Model
from .background import Exporter
from .log import announce, logger
from .placement import Placement
from .ranks import from_first_rank, sharding_of, wait_for_all
from .saving import describe_adapters, describe_model, save_model
from .snapshot import Snapshot, remove_abandoned

# The Trainer replaces its own checkpoints without asking. Two workers leave the other cores to the data loaders.
DEFAULTS = {"overwrite": True, "workers": 2}
CHOOSING_OPTIONS = ("step", "average_last")


class ExportCallback(TrainerCallback):
    """After each save, exports the checkpoint in the background. The keywords are those of `export`.

        Trainer(model, args, callbacks=[ExportCallback(scheme="fp8")])

    The export goes to `checkpoint-N-quantized`, or under a `save_total_limit` to `checkpoint-N/quantized`; without a
    scheme the word is `exported`. `output` names another place, in which `{step}` stands for the step.
    With `only_at_end`, only the final model is exported, to `<output_dir>/quantized`.
    """

    _running: ClassVar[WeakSet["ExportCallback"]] = WeakSet()

    def __init__(self, output: Place | None = None, *, only_at_end: bool = False, **options: Any) -> None:
        recipe = read_recipe(options.pop("recipe", None), options.pop("overrides", ()))
        given = {name: value for name, value in (options | {"output": output}).items() if value is not None}
        self.options: dict[str, Any] = DEFAULTS | recipe | given
        self._parsed = ExportOptions.parse(self.options)
        if self._parsed.scheme:
            scheme_for(Contents(Model({})), self._parsed)
        if self._parsed.run or self._parsed.experiment:
            raise OptionError("The callback exports the Trainer's own run, so it takes no `run` or `experiment`.")
        self._chooses_steps = any(name in self.options for name in CHOOSING_OPTIONS)
        if self._chooses_steps and not only_at_end:
            raise OptionError("`step` and `average_last` choose among a finished run's saves. Add only_at_end=True.")
        self.output, self.only_at_end = self.options.pop("output", None), only_at_end
        self._exporter: Exporter | None = None  # on the first rank only

    @property
    def exports(self) -> list[Release]:
        """What the latest run has exported so far. Empty on all ranks but the first."""
        return list(self._exporter.releases.values()) if self._exporter else []

    def wait(self) -> None:
        """Finishes the waiting exports. `train()` does so itself, unless it ends in an exception."""
        if self._exporter:
            self._exporter.collect(wait=True)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        self.wait()
        self._state, self._placement = state, Placement.choose(args, self.output, self._parsed, self.only_at_end)
        self._saved: int | None = None
        self._unfinished: int | None = None
        self._check_run(args, state, model)
        self._running.add(self)
        # neuron_parallel_compile only traces the run, and saves no weights.
        if args.process_index == 0 and os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY") != "1":
            remove_abandoned(self._placement.run)
            self._exporter = Exporter(self._placement)
            what = "The final model" if self.only_at_end else "Each checkpoint"
            announce(f"{what} will be exported to {self._placement.pattern}.")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save:
            self._finish_neuron_save(**kwargs)
        if self._exporter:
            self._exporter.collect()

    on_epoch_end = on_step_end

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._saved = state.global_step
        if getattr(args, "async_save", False):
            self._finish_neuron_save(**kwargs)
            self._unfinished = state.global_step
        elif not self.only_at_end:
            wait_for_all(args)
            self._submit(state.global_step, [self._placement.checkpoint(state.global_step)], **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish_neuron_save(**kwargs)
        if self.only_at_end:
            wait_for_all(args)
            self._submit(*self._final(args, state, kwargs["model"]), **kwargs)
        self.wait()
        self._running.discard(self)
        failures = self._exporter.failures if self._exporter else {}
        error = failures[min(failures)] if failures else None
        if error and len(failures) > 1:
            error.args = (f"{error} Later steps failed too: {some(sorted(failures)[1:], 10)}.",)
        # Every rank waits and raises, so that none goes on to a collective call alone.
        if shared := from_first_rank(args, error):
            raise error or shared

    def _check_run(self, args: Any, state: Any, model: Any) -> None:
        if state.is_hyper_param_search:
            raise OptionError("The Trainer does not tell callbacks where a trial is saved. Export after the search.")
        others = [other for other in self._running if other is not self and other._state is state]
        if any(other._placement.pattern == self._placement.pattern for other in others):
            raise OptionError(f"Two callbacks would write {self._placement.pattern}. Give each its own `output`.")
        if args.save_strategy == "no":
            if self.only_at_end and (self._chooses_steps or sharding_of(args, model)):
                raise OptionError("This export needs a checkpoint, and save_strategy is 'no'. Choose another strategy.")
            if not self.only_at_end:
                logger.warning("save_strategy is 'no', so nothing will be exported. Did you mean only_at_end=True?")

    def _finish_neuron_save(self, **kwargs: Any) -> None:
        """An asynchronous save is complete only once all ranks have waited for it together.

        They would do so when the next save begins, but that save may also rotate this one away.
        """
        step, self._unfinished = self._unfinished, None
        if step is not None:
            from neuronx_distributed.trainer.checkpoint import finalize_checkpoint  # type: ignore

            finalize_checkpoint()
            if not self.only_at_end:
                self._submit(step, [self._placement.checkpoint(step)], **kwargs)

    def _final(self, args: Any, state: Any, model: Any) -> tuple[int, list[Path]]:
        """The step and its checkpoints. There are none where the model is only in memory."""
        step = state.global_step
        steps = [each for each in list_steps(self._placement.run) if each.number <= step]
        if self._chooses_steps:
            return step, [each.path for each in steps]
        if getattr(args, "load_best_model_at_end", False) and state.best_model_checkpoint:
            best = Path(state.best_model_checkpoint).absolute()
            return step_number(best.name) or step, [best]
        if steps and (steps[-1].number == self._saved == step or sharding_of(args, model)):
            return steps[-1].number, [steps[-1].path]
        return step, [self._placement.checkpoint(step)] if sharding_of(args, model) else []

    def _submit(self, step: int, checkpoints: list[Path], model: Any, processing_class: Any, **kwargs: Any) -> None:
        def fill(snapshot: Snapshot) -> None:
            folders = [snapshot.add(checkpoint) for checkpoint in checkpoints]
            if not folders:
                folders = [snapshot.run / self._placement.checkpoint(step).name]
                folders[0].mkdir()
                save_model(model, folders[0])
            for folder in folders:
                describe_adapters(model, folder)
                if self._parsed.config is None:
                    describe_model(model, processing_class, folder)

        if self._exporter:
            self._exporter.submit(step, fill, self.options if self._chooses_steps else self.options | {"step": step})


class BitNetCallback(ExportCallback):
    """`ExportCallback(scheme="bitnet")`: each checkpoint also exists packed, four ternary weights to a byte."""

    def __init__(self, output: Place | None = None, **options: Any) -> None:
        options.setdefault("scheme", "bitnet")
        super().__init__(output, **options)
