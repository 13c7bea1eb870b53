"""The tables and the plot of `rfcoa_tables`."""

from dataclasses import dataclass
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from labrig.sessions.reporting.statistics import compute_mean, compute_success_rate, get_counted_cells
from labrig.sessions.reporting.tables import MISSING_VALUE, create_table
from labrig.victims.names import RFCOA_CLASSIFIERS
from tests.benchmarks import rfcoa_published as published

VIT_B_16 = "hf:google/vit-base-patch16-224"
NEAREST_PUBLISHED_NETWORKS = {VIT_B_16: "torchvision:vit_b_32"}
PUBLISHED_RATES = {"digital": published.DIGITAL_RATES, "prints": published.PRINTED_RATES}
PART_TITLES = {"digital": "digital", "prints": "simulated prints"}
METRIC_TITLES = {"ssim": "SSIM", "lpips": "LPIPS (VGG)", "lpips_alex": "LPIPS (AlexNet)"}


@dataclass
class Row:
    name: str
    method: str
    photo_count: int
    results: dict  # By part. A part that has not run is absent.

    def create_line(self):
        return {"method": self.name, "photographs": str(self.photo_count)}

    def select_results(self, part, networks, pose=published.PRINT_POSES["10 cm"]):
        return [cell for cell in self.results.get(part, ()) if cell.classifier in networks and cell.pose == pose]


def get_metric_title(metric):
    return METRIC_TITLES.get(metric, metric)


def get_network_groups(unseen_networks):
    return {"own": RFCOA_CLASSIFIERS, "unseen": unseen_networks}


def get_published_rate(part, method, networks):
    """Return the mean over `networks`, or None if the paper lacks one of them."""
    rates = dict(zip(published.NETWORKS, PUBLISHED_RATES[part][method], strict=True))
    values = [rates.get(NEAREST_PUBLISHED_NETWORKS.get(network, network)) for network in networks]
    return None if None in values else fmean(values) / 100


def get_published_stealth(metric, method):
    """The paper does not name the network of its LPIPS, so its figure stands beside each of ours."""
    return published.STEALTH.get(metric.partition("_")[0], {}).get(method)


def format_pair(value, published_value, number_format=".0%"):
    text = MISSING_VALUE if value is None else format(value, number_format)
    return text if published_value is None else f"{text} ({published_value:{number_format}})"


def compute_fraction(flags):
    return fmean(flags) if flags else None


def create_network_table(rows, part, unseen_networks, true_labels):
    """Table 2. The row with the most photographs gives the clean accuracy."""
    groups = get_network_groups(unseen_networks)
    columns = {name.rpartition("/")[2]: (name,) for name in (*RFCOA_CLASSIFIERS, *unseen_networks)} | groups
    reference_row = max(rows, key=lambda row: row.photo_count)
    lines = [reference_row.create_line() | {"method": published.CLEAN_ACCURACY}]
    for title, networks in columns.items():
        cells = reference_row.select_results(part, networks)
        accuracy = compute_fraction([cell.clean_label == true_labels[cell.pattern_name] for cell in cells])
        lines[0][title] = format_pair(accuracy, get_published_rate(part, published.CLEAN_ACCURACY, networks))
    lines[0]["own, label changed"] = ""
    for row in rows:
        lines.append(row.create_line())
        for title, networks in columns.items():
            rate = compute_success_rate(row.select_results(part, networks))
            lines[-1][title] = format_pair(rate, get_published_rate(part, row.method, networks))
        cells = get_counted_cells(row.select_results(part, RFCOA_CLASSIFIERS))
        changed_rate = compute_fraction([cell.predicted != cell.clean_label for cell in cells])
        lines[-1]["own, label changed"] = format_pair(changed_rate, None)
    notes = ["The published means are over the same networks as ours."]
    if VIT_B_16 in unseen_networks:
        notes.append("The published ViT is B/32.")
    return create_table(
        f"Table 2, {PART_TITLES[part]}: targeted success", lines, notes + describe_exclusions(rows, part)
    )


def describe_exclusions(rows, part):
    return [
        f"{row.name}: {count} of {len(row.results[part])} cells are excluded."
        for row in rows
        if (count := sum(bool(cell.excluded) for cell in row.results.get(part, ())))
    ]


def create_pose_table(rows, group, networks):
    """Table 3."""
    published_rates = published.WHITE_BOX_POSE_RATES if group == "own" else published.BLACK_BOX_POSE_RATES
    lines = []
    for row in rows:
        lines.append(row.create_line())
        for (title, pose), percentage in zip(published.PRINT_POSES.items(), published_rates[row.method], strict=True):
            rate = compute_success_rate(row.select_results("prints", networks, pose))
            lines[-1][title] = format_pair(rate, percentage / 100)
        for title, pose in published.CROPPED_POSES.items():
            lines[-1][title] = format_pair(compute_success_rate(row.select_results("prints", networks, pose)), None)
    notes = ["15 and 20 cm are 1.5 and 2 times the distance, with the crop fixed or cropped to the print."]
    if group == "unseen":
        notes.append(f"The published means are over nine networks, and ours over {len(networks)}.")
    return create_table(f"Table 3, simulated prints: targeted success on {group} networks", lines, notes)


def create_stealth_table(rows, metrics):
    """Table 4."""
    lines = []
    for row in rows:
        lines.append(row.create_line())
        for metric in metrics:
            mean = compute_mean(row.results.get("digital", ()), metric)
            lines[-1][get_metric_title(metric)] = format_pair(mean, get_published_stealth(metric, row.method), ".2f")
    return create_table("Table 4, digital: stealth", lines, ["The paper does not name its LPIPS network."])


def create_hardening_table(rows, true_labels):
    """Fig. 5(a). The clean accuracy shows whether the fine-tuning left a usable classifier."""
    lines = []
    for row in rows:
        cells = row.results["pgd-at"]
        accuracy = compute_fraction([cell.clean_label == true_labels[cell.pattern_name] for cell in cells])
        rates = {"clean accuracy": accuracy, "success": compute_success_rate(cells)}
        lines.append(row.create_line() | {title: format_pair(rate, None) for title, rate in rates.items()})
    return create_table("Fig. 5(a): targeted success after PGD-AT", lines, ["The attacks are not adapted to it."])


def create_tables(rows, unseen_networks, metrics, true_labels):
    def select_rows(part):
        return [row for row in rows if part in row.results]

    tables = [
        *(
            create_network_table(select_rows(part), part, unseen_networks, true_labels)
            for part in PUBLISHED_RATES
            if select_rows(part)
        ),
        *(create_pose_table(select_rows("prints"), *group) for group in get_network_groups(unseen_networks).items()),
        create_stealth_table(select_rows("digital"), metrics),
        create_hardening_table(select_rows("pgd-at"), true_labels),
    ]
    return [table for table in tables if table.rows]


def format_markdown(table):
    lines = [table.columns, ["---"] * len(table.columns), *table.rows]
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"## {table.title}\n\n{grid}\n\n{' '.join(table.notes)}\n"


def plot_success_against_stealth(rows, unseen_networks, metrics, title):
    """Plot a row of panels for each metric. As in the paper, stealth is that of the digital images."""
    panels = [(part, *group) for part in PUBLISHED_RATES for group in get_network_groups(unseen_networks).items()]
    figure = Figure((3.1 * len(panels) + 1.6, 2.8 * len(metrics) + 0.4), layout="constrained")
    grid = figure.subplots(len(metrics), len(panels), sharex="row", sharey=True, squeeze=False)
    for metric, axes_row in zip(metrics, grid, strict=True):
        for (part, group, networks), axes in zip(panels, axes_row, strict=True):
            for index, row in enumerate(rows):
                stealth = compute_mean(row.results.get("digital", ()), metric)
                measured = stealth, compute_success_rate(row.select_results(part, networks))
                paper = get_published_stealth(metric, row.method), get_published_rate(part, row.method, networks)
                if None not in measured:
                    axes.plot(measured[0], 100 * measured[1], "o", color=f"C{index}", markersize=8)
                if None not in paper and row.name == row.method:
                    axes.plot(paper[0], 100 * paper[1], "D", color=f"C{index}", markerfacecolor="none")
            axes.set(xlabel=get_metric_title(metric), ylim=(-5, 105))
            axes.set_title(f"{PART_TITLES[part]}, {group} networks", size="medium")
            axes.grid(alpha=0.3)
        axes_row[0].set_ylabel("targeted success, %")
    handles = [
        Line2D([], [], color=f"C{index}", linewidth=5, label=f"{row.name}, n = {row.photo_count}")
        for index, row in enumerate(rows)
    ]
    handles.append(Line2D([], [], color="k", marker="o", linestyle="", label="measured"))
    handles.append(Line2D([], [], color="k", marker="D", markerfacecolor="none", linestyle="", label="published"))
    figure.legend(handles=handles, loc="outside right upper", frameon=False)
    figure.supxlabel(title, size="medium")
    return figure
