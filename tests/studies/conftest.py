import pytest
from matplotlib.figure import Figure


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each figure, by the label of its horizontal axis. Nothing is rendered, which saves seconds."""
    found = {}

    def keep(figure, image, **_):
        found.update({axes.get_xlabel(): axes for axes in figure.axes})
        image.write(b"a picture")

    monkeypatch.setattr(Figure, "savefig", keep)
    return found
