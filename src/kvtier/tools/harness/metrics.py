"""What a process's /metrics says."""

from prometheus_client.parser import text_string_to_metric_families


class Metrics:
    """One scrape of a Prometheus endpoint."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.samples = [
            s for family in text_string_to_metric_families(text) for s in family.samples
        ]

    def total(self, name: str, **labels: str) -> float:
        """The sum of the samples that have this name and at least these labels."""
        return sum(
            s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()
        )

    def by(self, name: str, label: str) -> dict[str, float]:
        """Totals for each value of a label."""
        values = dict.fromkeys(s.labels[label] for s in self.samples if s.name == name)
        return {value: self.total(name, **{label: value}) for value in values}
