"""The public functions. They take options as keywords, named as in the CLI, and print nothing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack

from repack.checkpoint.checkpoint import Checkpoint
from repack.checkpoint.json_file import Json
from repack.checkpoint.source import Source, expand_home, is_hub_id
from repack.checkpoint.writer import DEFAULT_SHARD_BYTES
from repack.engines.fleet import Fleet, parse_fleet
from repack.engines.target import parse_target
from repack.errors import UsageError
from repack.gc_pause import collecting_rarely
from repack.model.model import Model
from repack.model.needs import OutputMethod
from repack.model.opening import name_base, open_decodable, open_model, open_sound
from repack.report.check import Report
from repack.validate.catalog import find_rule
from repack.validate.check import check_forward_pass, check_headers, check_weights
from repack.validate.finding import STAGES, Stage
from repack.validate.fleet import Outcomes
from repack.validate.probe.options import ProbeOptions
from repack.validate.subject import Subject
from repack.workers import Progress, no_progress, start_workers

if TYPE_CHECKING:  # a passing check is the commonest call, and it imports none of these
    from repack.report.diff import Diff
    from repack.report.evaluation import Evaluation
    from repack.report.fix import FixResult
    from repack.report.inspection import Inspection
    from repack.report.plan import Advice


class EngineOptions(TypedDict, total=False):
    engine: str | None
    engine_python: Source | None
    dtype: str
    quantization: str | None
    expert_parallel: bool
    cuda_toolkit: bool
    trust_remote_code: bool
    max_model_len: int | None
    kv_cache_dtype: str
    gpu_memory_utilization: float | None


def load(source: Source, *, revision: str | None = None) -> Model:
    """Open a checkpoint. Its values are read when asked for, as by `.dequantize(module)`."""
    return open_model(source, revision, download=True)


@collecting_rarely()
def check(
    source: Source | Checkpoint,
    *,
    tp: int = 1,
    gpu: str | None = None,
    target: Fleet = (),
    depth: Stage | None = None,
    base: Source | Checkpoint | None = None,
    max_kl: float | None = None,
    max_perplexity_ratio: float | None = None,
    strict: bool = False,
    ignore: str | Sequence[str] = (),
    revision: str | None = None,
    text: Source | None = None,
    tokens: int | None = None,
    device: str = "auto",
    endpoint: str | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
    before_probe: Callable[[Report, str], None] | None = None,
    **engine: Unpack[EngineOptions],
) -> Report:
    """Say whether `source` will load and talk sense on the target. Damage is a finding.

    `target` names several, as `["tp=4,gpu=a100", {"gpu": "l4"}]`. The other keywords fill them in.
    `ignore` has the codes of warnings to leave out.
    `before_probe` gets the report so far, and the probe's estimate of its time.
    """
    targets = parse_fleet(target, {"tp": tp, "gpu": gpu, **engine})
    options = ProbeOptions(text, tokens, device, endpoint, max_kl, max_perplexity_ratio)
    ignored = [find_rule(code).code for code in ([ignore] if isinstance(ignore, str) else ignore)]
    wants_samples = base is not None and depth != "headers"
    depth = _chosen_depth(depth, options, has_base=base is not None)
    if depth is None and is_hub_id(source):
        depth = "headers"
    model = open_model(source, revision, download=depth != "headers")
    depth = depth or ("headers" if model.checkpoint.config_only else "probe")
    base_model = (
        None if base is None else open_sound(name_base(base, model), download=depth == "probe")
    )

    outcomes = Outcomes.of_headers(Subject(model, targets[0], base_model), targets)
    outcomes = outcomes.with_installed_engines()
    if depth != "headers":
        from repack.validate.probe.run import import_probe

        meanwhile = partial(import_probe, device) if depth == "probe" else None
        with start_workers(scheduler, progress, meanwhile) as workers:
            scan = partial(check_weights, workers=workers, checksums=depth == "probe")
            outcomes = outcomes.after(scan)
    comparison = None
    if wants_samples:
        from repack.validate.samples.compare import check_against_base

        outcomes, comparison = check_against_base(outcomes, progress)
    if any(f.needs or f.severity == "error" for f in outcomes.merged().findings):
        from repack.rewrite.offer import with_offers

        outcomes = with_offers(outcomes)
    report = Report.of(outcomes, strict, comparison, ignored)
    if depth != "probe":
        return report

    def announce(estimate: str) -> None:
        if before_probe:
            before_probe(report, estimate)

    probe = partial(check_forward_pass, options=options, progress=progress, announce=announce)
    outcomes = outcomes.after(probe, runs_model=True)
    if endpoint:
        from repack.validate.probe.endpoint import check_endpoint

        outcomes = outcomes.after(partial(check_endpoint, url=endpoint, progress=progress))
    return Report.of(outcomes, strict, comparison, ignored)


def _chosen_depth(depth: Stage | None, options: ProbeOptions, *, has_base: bool) -> Stage | None:
    """An option of the probe's asks for the probe. None leaves it to the kind of source."""
    has_gate = options.max_kl is not None or options.max_perplexity_ratio is not None
    given = (options.text, options.tokens, options.endpoint)
    wants_probe = has_gate or any(option is not None for option in given)
    if depth not in (None, *STAGES):
        raise UsageError(f"--depth must be headers, weights or probe, not {depth!r}")
    if wants_probe and depth not in (None, "probe"):
        raise UsageError(
            "--text, --tokens, --endpoint, --max-kl and --max-perplexity-ratio need --depth probe"
        )
    if has_gate and not has_base:
        raise UsageError("--max-kl and --max-perplexity-ratio need --base, which may be `auto`")
    return "probe" if wants_probe else depth


@collecting_rarely()
def fix(
    source: Source,
    out: Source,
    *,
    tp: int | str | Sequence[int] = 1,
    gpu: str | None = None,
    target: Fleet = (),
    format: OutputMethod | None = None,
    scales: Literal["channel"] | None = None,
    base: Source | None = None,
    allow_lossy: bool = False,
    dry_run: bool = False,
    max_shard_size: int | str = DEFAULT_SHARD_BYTES,
    revision: str | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
    **engine: Unpack[EngineOptions],
) -> "FixResult":
    """Write a copy of `source` that passes on every target. Raises FixRefusedError if none can."""
    from repack.report.fix import FixResult
    from repack.rewrite.fix import run_fix
    from repack.rewrite.request import parse_request, parse_size, parse_tp_sizes

    targets = parse_fleet(target, {"gpu": gpu, **engine}, parse_tp_sizes(tp))
    plan, written, unknowns = run_fix(
        source,
        expand_home(out),
        parse_request(targets, format, scales),
        revision=revision,
        base=base,
        allow_lossy=allow_lossy,
        dry_run=dry_run,
        shard_bytes=parse_size(max_shard_size),
        scheduler=scheduler,
        progress=progress,
    )
    return FixResult(plan, expand_home(out), written, unknowns)


def plan(
    base: Source,
    *,
    tp: int = 1,
    gpu: str | None = None,
    target: Fleet = (),
    recipe: Source | None = None,
    revision: str | None = None,
    **engine: Unpack[EngineOptions],
) -> "Advice":
    """Say how to quantize `base` so that it runs on every target, from its config alone.

    `recipe` names a new file, for the best option as a recipe of llm-compressor's.
    """
    from repack.advice.options import weigh_options
    from repack.advice.recipe import write_recipe
    from repack.report.plan import Advice

    targets = parse_fleet(target, {"tp": tp, "gpu": gpu, **engine})
    model = open_model(base, revision, download=False)
    advice = Advice(model.label, targets, weigh_options(model, targets))
    if recipe is None or not advice.options:
        return advice
    write_recipe(advice.options[0], expand_home(recipe))
    return replace(advice, recipe=expand_home(recipe))


def inspect(
    source: Source,
    *,
    tp: int | str | Sequence[int] | None = None,
    gpu: str | Sequence[str] | None = None,
    revision: str | None = None,
    **engine: Unpack[EngineOptions],
) -> "Inspection":
    """Say what `source` is and where it runs, from its headers."""
    from repack.engines.gpus import find_gpu
    from repack.report.inspection import Inspection
    from repack.report.summary import module_kinds
    from repack.rewrite.request import parse_tp_sizes
    from repack.rewrite.support_matrix import TP_SIZES, support_matrix, usual_gpus

    gpus = [find_gpu(name) for name in (gpu.split(",") if isinstance(gpu, str) else gpu or ())]
    tp_sizes = TP_SIZES if tp is None else parse_tp_sizes(tp)
    subject = Subject(open_model(source, revision, download=False), parse_target(**engine))
    outcome = check_headers(subject)
    cells = support_matrix(subject, outcome.findings, gpus or usual_gpus(), tp_sizes)
    damage = [finding for finding in outcome.errors if finding.blame == "checkpoint"]
    return Inspection(subject.model, subject.target, module_kinds(subject.model), cells, damage)


@collecting_rarely()
def diff(
    a: Source, b: Source, *, scheduler: str | None = None, progress: Progress = no_progress
) -> "Diff":
    """Compare the tensors, across formats and padding, and the configs and tokenizers."""
    from repack.report.diff import Diff
    from repack.rewrite.proof.as_read import differences_as_read
    from repack.rewrite.proof.comparison import compare

    first, second = open_decodable(a), open_decodable(b)
    with start_workers(scheduler, progress) as workers:
        for folder in filter(None, (model.checkpoint.store.folder for model in (first, second))):
            workers.require_visible(folder)
        comparison = compare(first, second, workers)
    settings = differences_as_read(first, second)
    return Diff(first.label, second.label, replace(comparison, settings=settings))


def evaluate(
    source: Source,
    *,
    tasks: str | Sequence[str],
    base: Source | None = None,
    include_path: Source | None = None,
    limit: int | None = None,
    num_fewshot: int | None = None,
    device: str = "auto",
    revision: str | None = None,
    progress: Progress = no_progress,
) -> "Evaluation":
    """Run lm-eval's tasks, given by name or as YAML files, on any format that repack reads.

    With `base`, that model runs them too, and the result has the recovery on each.
    """
    from repack.report.evaluation import Baseline, Evaluation
    from repack.runtime import evaluation

    model = open_decodable(source, revision)
    original = None if base is None else open_decodable(name_base(base, model))

    def score(subject: Model) -> Json:
        results: Json = evaluation.evaluate(
            subject,
            tasks.split(",") if isinstance(tasks, str) else tasks,
            include_path=include_path,
            limit=limit,
            num_fewshot=num_fewshot,
            device=device,
            progress=progress,
        )
        return results

    own = score(model)
    baseline = Baseline(original.label, score(original)["results"]) if original else None
    return Evaluation(model.label, own["results"], own["higher_is_better"], baseline)
