import shutil
from pathlib import Path

import pytest

from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.recipe import find_task
from gptcli.data.tasks.splits import TaskData, take_sample
from gptcli.errors import UsageError

SIZES = {
    "mnli": {"train": 4974, "dev_matched": 9815, "dev_mismatched": 9832, "dev": 19647},
    "snli": {"train": 9999, "dev": 9842, "test": 9824},
    "scitail": {"train": 999, "dev": 305, "test": 2126},
    "qnli": {"train": 9999, "dev": 5463},
    "rte": {"train": 2490, "dev": 277, "test": 3000},
    "story_cloze": {"train": 1497, "dev": 374, "test": 1871},
    "race": {"train": 87866, "dev": 4887, "test": 4934, "dev_middle": 1436, "test_high": 3498},
    "cola": {"train": 8551, "dev": 1043, "test": 1063},
    "sst2": {"train": 67349, "dev": 872, "test": 1821},
    "mrpc": {"train": 3668, "dev": 408, "test": 1725},
    "stsb": {"train": 5749, "dev": 1500, "test": 1379},
    "qqp": {"train": 20000, "dev": 3496},
    "dprd": {"train": 1322, "test": 564},
}


@pytest.mark.parametrize("name", SIZES)
def test_the_publishers_files_load_whole(name, shared_data):
    data = TaskData.locate(find_task(name), shared_data)
    assert {split: len(data.split(split).examples) for split in SIZES[name]} == SIZES[name]


@pytest.mark.parametrize("name", SIZES)
def test_files_and_hub_give_the_same_examples(name, published, monkeypatch):
    monkeypatch.chdir(published / "hub")
    task = find_task(name)
    files, hub = TaskData.locate(task, published / "files"), TaskData.locate(task, None)
    assert files.home and not hub.home and task.split_names(task.files) == task.split_names(task.hub)
    for split in task.split_names(task.files):
        ours, theirs = (
            [(e.texts, e.choices, e.label, e.part) for e in data.split(split).examples] for data in (files, hub)
        )
        assert ours == theirs and all('5" n/a' in texts[0] for texts, *_ in ours)
    assert len({example.label for example in files.split("train").examples}) > 1


def test_rows_without_a_gold_label_are_left_out_and_counted(published, caplog):
    caplog.set_level("INFO", "gptcli")
    assert len(TaskData.locate(find_task("snli"), published / "files").split("dev").examples) == 11
    assert "Left out 2 rows of dev" in caplog.text


def test_data_is_found_in_its_own_folder_in_an_archive_by_variable_and_by_default(published, monkeypatch):
    task = find_task("R.T.E")
    expected = TaskData.locate(task, published).split("dev").examples
    shutil.copytree(published / "files/glue/RTE", "any-name")
    Path("data").mkdir()
    shutil.make_archive("data/RTE", "zip", published / "files/glue", "RTE")
    for data in ("any-name", "data/RTE.zip", None):
        assert TaskData.locate(task, data).split("validation").examples == expected
    monkeypatch.setenv("GPTCLI_DATA", str(published / "files/glue/MNLI/../../RACE"))
    with pytest.raises(UsageError, match=r"no data for RTE.*gluebenchmark.*train\.tsv"):
        TaskData.locate(task, None)


def test_a_sample_depends_on_content_alone_and_grows_by_adding():
    examples = [Example((f"text {number}",)) for number in range(100)]
    sample, rest = take_sample(examples, 10)
    assert len(sample) == 10 and set(sample) | set(rest) == set(examples) and sample != examples[:10]
    assert set(sample) == set(take_sample(examples[::-1], 10)[0]) < set(take_sample(examples, 20)[0])


def test_loose_files_are_never_taken_for_a_task_by_accident(published):
    task = find_task("rte")
    shutil.copytree(published / "files/glue/QNLI", "data")
    assert TaskData.locate(task, None).home is None
    shutil.copytree(published / "files/glue/RTE", "data/glue/RTE")
    assert TaskData.locate(task, None).home == Path("data/glue/RTE")
    with pytest.raises(UsageError, match="Both data and"):
        TaskData.locate(task, "data")


def test_a_known_place_comes_before_the_variable_and_after_the_flag(published, monkeypatch):
    task = find_task("rte")
    shutil.copytree(published / "files/glue/RTE", "beside")
    for variable in (published / "files", "gone"):
        monkeypatch.setenv("GPTCLI_DATA", str(variable))
        assert TaskData.locate(task, None, [Path("beside")]).home == Path("beside")
    assert TaskData.locate(task, published / "files", [Path("beside")]).home == published / "files/glue/RTE"


@pytest.mark.parametrize(
    ("columns", "rows"),
    [
        ("[options]", 'q,options,label\nWhich?,"[""red"", ""blue""]",blue\n'),
        ("[a, b, c]", "q,a,b,c,label\nWhich?,red,blue,,blue\n"),
    ],
)
def test_a_recipe_reads_answers_as_a_users_file_does(columns, rows):
    Path("rows.csv").write_text(rows)
    files = f"{{columns: {{texts: [q], choices: {columns}}}, splits: {{train: rows.csv}}}}"
    Path("mine.yaml").write_text(f"name: mine\nformat: multiple-choice\nfiles: {files}\n")
    (example,) = TaskData.locate(find_task("mine.yaml"), ".").split("train").examples
    assert (example.choices, example.label) == (("red", "blue"), 1)
