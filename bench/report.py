"""Results as a table, as JSON and as a chart."""
import json
import statistics
from dataclasses import dataclass
from html import escape
from pathlib import Path

from rig import Figures

Results = dict[str, list[Figures]]
ROW, LEFT, UNIT, WIDEST = 22, 430, 150, 2.0


@dataclass
class Ratio:
    case: str
    baseline: str
    goal: float
    figure: str = "iops"

    def of(self, results: Results) -> float | None:
        """The median of each round's own. A peer counts by its best variant, named after a
        comma."""
        variants = [rounds for name, rounds in results.items()
                    if name == self.baseline or name.startswith(self.baseline + ",")]
        if self.case not in results or not variants:
            return None
        return min(statistics.median(ours[self.figure] / theirs[self.figure]
                                     for ours, theirs in zip(results[self.case], rounds))
                   for rounds in variants)

    @property
    def title(self) -> str:
        work, other = self.baseline.split(": ")
        return f"{self.case} / {other if self.case.startswith(work + ':') else work}" + (
            "" if self.figure == "iops" else f" ({self.figure})")


def chart(ratios: list[tuple[Ratio, float]]) -> str:
    height = ROW * (len(ratios) + 2)
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDEST * UNIT + 50:.0f}" '
             f'height="{height}" font-family="sans-serif" font-size="13">',
             '<rect width="100%" height="100%" fill="white"/>',
             f'<text x="{LEFT}" y="{height - 10}">'
             'Longer is better. The black mark is the goal.</text>']
    for row, (ratio, value) in enumerate(ratios):
        top, width = ROW * row + 10, min(value, WIDEST) * UNIT
        goal = LEFT + min(ratio.goal, WIDEST * ratio.goal / max(value, WIDEST)) * UNIT
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{escape(ratio.title)}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{width:.0f}" height="16" '
            f'fill="{"#4c9a6a" if round(value, 2) >= ratio.goal else "#d9a441"}"/>',
            f'<rect x="{goal - 1:.0f}" y="{top - 2}" width="2" height="20"/>',
            f'<text x="{max(LEFT + width, goal) + 6:.0f}" y="{top + 13}">{value:.2f}</text>']
    return "\n".join(parts) + "\n</svg>\n"


def publish(results: Results, wanted: list[Ratio], folder: Path) -> None:
    medians = {name: {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
               for name, rounds in results.items()}
    print(f"{'':42}{'kIOPS':>7}{'lowest':>8}{'highest':>8}")
    for name, figures in sorted(medians.items()):
        rates = [each["iops"] / 1000 for each in results[name] if "iops" in each]
        spread = f"{statistics.median(rates):7.1f}{min(rates):8.1f}{max(rates):8.1f}" \
            if rates else ""
        print(f"{name:42}{spread:23}", *(f" {key} {value:.4g}" for key, value in figures.items()
                                         if key != "iops"))
    ratios = [(ratio, value) for ratio in wanted if (value := ratio.of(results))]
    for ratio, value in ratios:
        print(f"{ratio.title}: {value:.2f} (goal: {ratio.goal})")
    folder.mkdir(parents=True, exist_ok=True)
    listed = [{"name": ratio.title, "value": value, "goal": ratio.goal} for ratio, value in ratios]
    (folder / "results.json").write_text(
        json.dumps({"rounds": results, "medians": medians, "ratios": listed}, indent=1))
    (folder / "results.svg").write_text(chart(ratios))
    print(f"{len(wanted) - len(ratios)} ratios were not measured. JSON and chart: {folder}.")
