"""`summary`: lists a network's layers without allocating its parameters."""

from ml_collections import ConfigDict

from imgclf.commands.preparation import resolve_image_size, scan_data
from imgclf.data.labels import resolve_classes
from imgclf.estimators.registry import create_estimator


def format_model_summary(config: ConfigDict) -> str:
    class_count, footer = len(config.data.classes), []
    catalog = scan_data(config) if config.data.path and not (class_count and all(config.data.size)) else None
    if catalog and not class_count:
        class_count = len(resolve_classes(catalog, (), config.data.path)[1])
    if not class_count:
        class_count, footer = 2, ["This assumes 2 classes; set data.path or data.classes for the actual count."]
    network = create_estimator(resolve_image_size(config, catalog), class_count).network
    rows = [
        ("Layer", "Output shape", "Parameters"),
        *(
            (row["layer"], " × ".join(map(str, row["shape"])), f"{row['parameters']:,}")
            for row in network.list_layers()
        ),
        ("Total", "", f"{network.parameter_count:,}"),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        f"{name:<{widths[0]}}  {shape:<{widths[1]}}  {parameter_count:>{widths[2]}}"
        for name, shape, parameter_count in rows
    ]
    return "\n".join(lines + footer)
