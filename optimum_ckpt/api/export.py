"""`export`: from a training run to a release."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..backends.locate import as_path, is_hub_id, locate
from ..backends.steps import CONTAINER, metrics_at
from ..core.errors import OptionError
from ..core.remote import is_remote
from ..execution.plan import Plan
from ..formats.manifest import CARD_NAME, MANIFEST_NAME
from ..release.card import Facts, users_card, write_card
from ..release.settings import for_inference
from ..transforms.average import average
from ..transforms.precision import declared_dtype
from ..verification.own_class import require_fit
from .guard import guarded
from .merging import Contents, contents_of, hub_id
from .options import Options, Place, require_known
from .recipe import read_recipe
from .rendering import Rendering, render, scheme_for
from .runs import Choice, choose_steps
from .writing import Conversion, require_apart, write

RELEASES = "releases"
EXPERIMENT_KEYS = ("parent", "child")


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    run: Place | None = None
    output: Place | None = None
    step: int | str = "latest"
    average_last: int | None = None
    push_to_hub: str | None = None
    public: bool = False
    model: Mapping[str, Any] | None = None  # config.json, for a model that is no transformers class
    model_class: str | None = None
    experiment: Mapping[str, Any] | None = None

    @property
    def experiment_path(self) -> Path | None:
        if not (experiment := self.experiment):
            return None
        require_known(experiment, EXPERIMENT_KEYS, "experiment.")
        path = Path(*(str(experiment[key]) for key in EXPERIMENT_KEYS if experiment.get(key) is not None))
        if path.is_absolute() or ".." in path.parts:
            raise OptionError(f"experiment.parent and experiment.child must name folders inside RUN, not {path}.")
        return path


@dataclass(frozen=True)
class Release(Conversion):
    step: int | None
    averaged_steps: list[int]
    metrics: dict[str, float]
    url: str | None = None


@guarded
def export(
    run: Place | None = None,
    output: Place | None = None,
    *,
    recipe: Place | None = None,
    overrides: Sequence[str] = (),
    **options: Any,
) -> Release:
    """Picks a step of a run and writes a folder that is ready to publish. See `ExportOptions` for the keywords.

    Keywords win over `overrides` ("key=value"), and those over the `recipe` file. Without `output`, the release goes
    to `releases/<run name>/step_000500`.

        export("runs/sft", step="best", scheme="fp8", push_to_hub="me/sft-fp8")
    """
    started = time.perf_counter()
    given = {name: value for name, value in (options | {"run": run, "output": output}).items() if value is not None}
    parsed = ExportOptions.parse(read_recipe(recipe, overrides) | given)
    if parsed.run is None:
        raise OptionError("Name a RUN, as an argument or as `run` in the recipe.")
    experiment, repository = parsed.experiment_path, None
    if parsed.push_to_hub:
        if parsed.output is not None and is_remote(as_path(parsed.output)):
            raise OptionError("--push-to-hub uploads from a local folder, so OUTPUT cannot be a URL.")
        from ..release.hub import Repository

        repository = Repository.checked(parsed.push_to_hub, parsed.public)

    path = locate(as_path(parsed.run) / experiment if experiment else parsed.run)
    choice = choose_steps(path, parsed.step, parsed.average_last or 1, parsed)
    chosen, name = choice.steps[-1], experiment or _run_name(parsed.run, choice.run)
    contents = _contents(choice, parsed)
    step_name = "final" if chosen.number is None else f"step_{chosen.number:06}"
    target = as_path(Path(RELEASES, name, step_name) if parsed.output is None else parsed.output)
    dtype = parsed.target_dtype or (None if contents.model.is_packed else declared_dtype(contents.model))
    rendering = render(contents, target, parsed, scheme_for(contents, parsed) if parsed.scheme else None, dtype)
    require_apart(rendering, chosen.path, chosen.checkpoint)

    facts = _facts(rendering, choice, str(name), repository.name if repository else None, parsed)
    is_lone_file = rendering.folder != target  # a .gguf among the user's other files gets no companions
    if not is_lone_file:
        card = users_card(target, chosen.path, choice.run) or write_card(facts)
        recorded = {key: getattr(facts, key) for key in ("step", "averaged_steps", "base_model", "dtype", "scheme")}
        rendering = replace(rendering, plan=rendering.plan | Plan({CARD_NAME: card}, manifest=recorded))
    result = write(rendering, chosen.path, chosen.checkpoint, parsed, started)

    url = None
    if repository and not parsed.dry_run:
        names = [*rendering.plan.files, *([] if is_lone_file else [MANIFEST_NAME])]
        url = repository.upload(rendering.folder, names, f"Upload {step_name}")
    return Release(
        **vars(result), step=facts.step, averaged_steps=facts.averaged_steps, metrics=dict(facts.metrics), url=url
    )


def _run_name(given: Place, run: Path) -> str:
    if is_hub_id(given):
        return Path(given).name
    return run.parent.name if run.name == CONTAINER and run.parent.name else run.name


def _contents(choice: Choice, options: ExportOptions) -> Contents:
    *earlier, contents = (contents_of(step.checkpoint, options, merge_by_default=True) for step in choice.steps)
    model = contents.model
    if options.model is not None:
        if model.is_transformers or contents.adapters:
            raise OptionError("The `model` section is for custom models, and this checkpoint has a config of its own.")
        model = replace(model, config=dict(options.model))
    if earlier:
        if contents.adapters:
            raise OptionError("The mean of LoRA matrices is not the mean of their models. Leave out --no-merge-lora.")
        is_cast_later = bool(options.target_dtype or declared_dtype(model))
        model = average([*(each.model for each in earlier), model], keep_float32=is_cast_later)
    if options.model_class:
        require_fit(model, options.model_class)
    base_model = contents.base_model or hub_id(model.setting("_name_or_path"))
    model = for_inference(replace(model, notes=(*choice.notes, *model.notes)))
    return replace(contents, model=model, base_model=base_model)


def _facts(rendering: Rendering, choice: Choice, title: str, repository: str | None, options: ExportOptions) -> Facts:
    model, adapters, chosen = rendering.contents.model, rendering.contents.adapters, choice.steps[-1]
    if rendering.plan.is_gguf:
        library, loader = "gguf", None
    elif adapters:
        is_causal = all(adapter.setting("task_type") == "CAUSAL_LM" for adapter in adapters.values())
        library, loader = "peft", "peft:AutoPeftModel" + ("ForCausalLM" if is_causal else "")
    elif model.is_transformers:
        name = "AutoModelForCausalLM" if model.is_causal else model.architecture
        library, loader = "transformers", f"transformers:{name or 'AutoModel'}"
    else:
        library, loader = "pytorch", options.model_class
    is_mean = len(choice.steps) > 1
    dtype = model.dtype or next((adapter.dtype for adapter in adapters.values()), None)
    return Facts(
        title=repository or title,
        repository=repository,
        base_model=rendering.contents.base_model,
        step=chosen.number,
        averaged_steps=[step.number or 0 for step in choice.steps] if is_mean else [],
        metrics={} if is_mean else metrics_at(chosen.state, chosen.number),  # nobody evaluated the mean
        dtype=dtype.name if dtype and library != "gguf" else None,
        scheme=rendering.scheme,
        library=library,
        loader=loader,
    )
