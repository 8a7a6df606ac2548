"The scorecard as markdown."

from collections.abc import Iterable, Sequence

from fastcore.basics import groupby

from .faults import FAULTS
from .recipes import RECIPES
from .scoring import Outcome, Stock, Verdict


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    body = ["| " + " | ".join(header) + " |", "|" + "---|" * len(header), *lines] if lines else ["None."]
    return "\n".join([f"### {title}", "", *body, ""])


def sound_runs(outcomes: dict[str, list[Outcome]]) -> str:
    def row(method: str, runs: list[Outcome]) -> tuple:
        same = "" if runs[0].same_weights is None else sum(run.same_weights for run in runs)
        return method, len(runs), sum(bool(run.alarms) for run in runs), same

    header = "", "Runs", "Runs with a finding", "Runs with the weights of stock fastai"
    return table("Recipes with nothing wrong", header, (row(*item) for item in outcomes.items()))


def false_alarms(outcomes: dict[str, list[Outcome]]) -> str:
    rows = [
        (method, f"`{run.stock.recipe}`", run.stock.seed, run.problems[0].splitlines()[0])
        for method, runs in outcomes.items()
        for run in runs
        if run.problems
    ]
    return table("False alarms", ("", "Recipe", "Seed", "What happened"), rows)


def learnt(verdicts: list[Verdict]) -> str:
    pasted = [verdict.learns for verdict in verdicts if verdict.learns is not None]
    return f"{sum(pasted)} of {len(pasted)}" if pasted else "not pasted"


def faults(verdicts: list[Verdict]) -> str:
    counted = [verdict for verdict in verdicts if verdict.named is not None]
    rows = []
    for key, runs in groupby(counted, lambda verdict: verdict.fault).items():
        codes = " or ".join(f"`{code}`" for code in FAULTS[key].codes)
        rows.append((FAULTS[key].name, codes, len(runs), sum(run.named for run in runs), learnt(runs)))
    named = sum(verdict.named for verdict in counted)
    share = f"**{named} ({named / max(len(counted), 1):.1%})**"
    rows.append(("**All**", "", f"**{len(counted)}**", share, f"**{learnt(counted)}**"))
    left_out = f"In {len(verdicts) - len(counted)} more runs the change did not produce the fault.\n"
    header = "Fault", "Right code", "Recipes", "Named", "Learns after the fix"
    return table("Faults", header, rows) + "\n" + left_out


def misses(verdicts: list[Verdict]) -> str:
    missed = [v for v in verdicts if False in (v.named, v.learns)]
    groups = groupby(missed, lambda v: (v.fault, "named, but not learnt after the fix" if v.named else v.summary))
    rows = [
        (FAULTS[key].name, summary, ", ".join(f"`{verdict.recipe}`" for verdict in runs))
        for (key, summary), runs in groups.items()
    ]
    return table("Misses", ("Fault", "What came instead", "Recipes"), rows)


def slips(results: dict[tuple[str, str], tuple[bool, bool, str]]) -> str:
    "`results` has, for each step and slip, whether its cause was named, whether its fix worked, and what was said."
    rows = []
    for step, keys in groupby(results, lambda key: key[0]).items():
        named, works, _ = zip(*map(results.get, keys), strict=True)
        missed = "; ".join(name for (_, name), is_cured in zip(keys, works, strict=True) if not is_cured)
        rows.append((step.capitalize(), len(keys), sum(named), sum(works), missed))
    return table("Slips outside a fit", ("Step", "Slips", "True cause", "And a fix that works", "Missed"), rows)


def recipes(stocks: list[Stock]) -> str:
    rows = [(f"`{s.recipe}`", RECIPES[s.recipe].kind, RECIPES[s.recipe].name, s.steps) for s in stocks if s.seed == 0]
    return table("The recipes", ("Recipe", "Kind", "What it is", "Steps of its last fit"), rows)
