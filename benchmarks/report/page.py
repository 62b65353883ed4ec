"""Puts `docs/benchmarks.md` together."""

import statistics

from benchmarks import trained_experts
from benchmarks.measurement import ROUNDS
from benchmarks.report import contents
from benchmarks.report.tables import Results, Table, losses, markdown, numbered_notes, paragraph

SECTIONS = {
    "Whole models": contents.WHOLE_MODELS,
    "Against the fastest peers": contents.FASTEST_PEERS,
    "Layers against bf16": contents.LAYERS,
    "Overheads and loading": contents.OVERHEADS,
    "Training loss": contents.TRAINING_LOSS,
}
TABLES = [table for tables in SECTIONS.values() for table in tables]

_INTRODUCTION = """Unless [Method](#method) says otherwise, figures were measured on {device}. A speed ratio is the
    peer's time over jaxq's, so above 1 jaxq is the faster. Where a row sums up several cases, it gives their geometric
    mean and their range, and [benchmarks.json](benchmarks.json) has each case. Products' shapes are M x N x K."""
_ABOUT_NOTES = "A raised number points to a note at the end, on how far that row can be trusted."
_LOSSES = """Every row of this page in which a peer is faster in at least one case, with the worst first. Clock rates
    drift by a few percent, so a ratio near 1 is a tie."""
_METHOD = (
    """`python -m benchmarks` measures every suite and makes this page. Name some suites to measure only those, or pass
    `--render-only` to measure none. Each suite has a process of its own. With `--jobs`, several compile at once, and
    the others are stopped while one is timed. DeepGEMM, Marlin and triton_kernels are raced as vLLM 0.24.0 sets them
    up, where it is installed. The JSON records each suite's commit and how long it took, and the table below shows any
    `XLA_FLAGS` that were set. For developers, the command also prints the project's targets.""",
    f"""Ops and layers are timed on random inputs, after a check of their results. A time is the median of {ROUNDS}
    calls, or {trained_experts.ROUNDS} for experts in training, in which both sides take turns in one process. Calls
    rotate through copies of their inputs, or follow a read of 1 GiB, so that none finds its weights in the L2 cache.
    Attention and experts in training have one large copy. Clock rates drift, so compare only within a row.""",
    """There are three clocks. Generating, training steps, host times, waiting and loading are in wall time, as medians
    of three runs or more where the work can be repeated. A CUDA graph is timed with events, so the gaps between its
    kernels count: that is so for transformers' decoding step, expert layers in inference, the three peers from vLLM,
    and the `shapes` and `elements` suites. All else is the time in which `torch.profiler` sees any of a call's kernels
    run, which serves JAX and torch alike.""",
)


def render(results: Results) -> str:
    def section(title: str, tables: list[Table]) -> list[str]:
        return [f"## {title}", *(each for table in tables for each in table.render(results))]

    notes = "\n".join(f"{number}. {note}" for number, note in numbered_notes(results))
    device = statistics.mode(run.device for run in results.values())
    models, peers, *others = (section(*each) for each in SECTIONS.items())
    paragraphs = [
        "# Benchmarks",
        paragraph(f"{_INTRODUCTION.format(device=device)} {_ABOUT_NOTES if notes else ''}"),
        "![Tokens a second from whole models, and speed ratios against each peer](speed.png)",
        *models,
        *peers,
        *("## Where jaxq loses", paragraph(_LOSSES), losses(TABLES, results)),
        *(each for other in others for each in other),
        *("## Method", *map(paragraph, _METHOD), _runs(results)),
        *(("### Notes", notes) if notes else ()),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _runs(results: Results) -> str:
    machines: dict[str, list[str]] = {}
    for name, run in results.items():
        machines.setdefault(run.machine, []).append(name)
    rows = []
    for machine, names in machines.items():
        first, last = (pick(results[name].date for name in names) for pick in (min, max))
        rows.append([machine, first if first == last else f"{first} to {last}", ", ".join(f"`{x}`" for x in names)])
    return markdown(["measured on", "date", "suites"], rows)
