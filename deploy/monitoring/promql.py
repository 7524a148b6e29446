"""Build PromQL expressions from the metrics catalogue.

`by` lists the labels that a sum keeps, `over` is a range such as "5m", and `matchers` selects
series by label value. A label that the metric does not have raises `ValueError`.
"""

from collections.abc import Iterable

from featurestream.observability.metrics import Metric


def select_series(metric: Metric, **matchers: str) -> str:
    _check_labels(metric, matchers)
    conditions = ", ".join(f'{label}="{value}"' for label, value in matchers.items())
    return f"{metric.name}{{{conditions}}}" if matchers else metric.name


def sum_series(metric: Metric, *by: str) -> str:
    return _format_sum(metric, by, metric.name)


def sum_rate(counter: Metric, *by: str, over: str) -> str:
    return _format_sum(counter, by, f"rate({counter.name}[{over}])")


def sum_increase(counter: Metric, *by: str, over: str, **matchers: str) -> str:
    return _format_sum(counter, by, f"increase({select_series(counter, **matchers)}[{over}])")


def count_observations(histogram: Metric, *by: str, over: str) -> str:
    return sum_increase(histogram._replace(name=f"{histogram.name}_count"), *by, over=over)


def estimate_quantile(quantile: float, histogram: Metric, *by: str, over: str) -> str:
    buckets = histogram._replace(name=f"{histogram.name}_bucket", labels=(*histogram.labels, "le"))
    return f"histogram_quantile({quantile}, {sum_rate(buckets, *by, 'le', over=over)})"


def _format_sum(metric: Metric, by: tuple[str, ...], expression: str) -> str:
    _check_labels(metric, by)
    return f"sum by ({', '.join(by)}) ({expression})" if by else f"sum({expression})"


def _check_labels(metric: Metric, labels: Iterable[str]) -> None:
    # Prometheus adds the `instance` label to every series that it scrapes.
    if unknown_labels := set(labels) - {*metric.labels, "instance"}:
        raise ValueError(f"{metric.name} has no label {', '.join(sorted(unknown_labels))}")
