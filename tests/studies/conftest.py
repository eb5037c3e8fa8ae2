import pytest
from matplotlib.figure import Figure


@pytest.fixture(autouse=True)
def _without_waiting_for_the_machine(monkeypatch):
    """A study times the processor and writes hundreds of small files. Other tests cover both."""
    monkeypatch.setattr("gptcli.training.cost.matmul_flops_per_second", lambda hardware: 1e11)
    monkeypatch.setattr("gptcli.studies.estimate._PROBE_SECONDS", 0.1)
    monkeypatch.setattr("os.fsync", lambda file: None)


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each figure, by the label of its horizontal axis. Nothing is rendered, which saves seconds."""
    found = {}

    def keep(figure, image, **_):
        found.update({axes.get_xlabel(): axes for axes in figure.axes})
        image.write(b"a picture")

    monkeypatch.setattr(Figure, "savefig", keep)
    return found
