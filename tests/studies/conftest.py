import pytest
from matplotlib.figure import Figure


@pytest.fixture(autouse=True)
def _without_waiting_for_the_machine(monkeypatch):
    """A study times the processor and writes hundreds of small files. Other tests cover both."""
    monkeypatch.setattr("gptcli.training.cost.matmul_flops_per_second", lambda hardware: 1e11)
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


@pytest.fixture
def trusting_short_runs(monkeypatch):
    """Give verdicts even on runs that end above the unigram loss, as most of those in tests do."""
    monkeypatch.setattr("gptcli.studies.report.claims.UNIGRAM_MARGIN", -100)


@pytest.fixture(autouse=True)
def _without_searching_the_corpus(request, monkeypatch):
    """The invented corpus and tasks are made of the same few sentences, so every study would be refused."""
    if request.path.name != "test_own_files.py":
        monkeypatch.setattr("gptcli.studies.run.refuse_contamination", lambda cells: None)
