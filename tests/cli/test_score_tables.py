import pytest

from gptcli.cli.score_tables import score_report
from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.recipe import find_task
from gptcli.data.tasks.splits import Split
from gptcli.scoring.scores import score_predictions

ALWAYS_YES = 'always predicting "duplicate", whose F1 is 57.1.'


@pytest.mark.parametrize(
    ("positives", "hits", "false_alarms", "verdict"),
    [
        (40, 20, 20, f"This score is no better than {ALWAYS_YES}"),
        (40, 24, 16, f"These examples do not show that the model is better than {ALWAYS_YES}"),
        (40, 38, 2, None),
        (70, 50, 20, "This score is no better than the majority class."),
    ],
)
def test_an_f1_is_judged_against_the_best_constant_prediction(positives, hits, false_alarms, verdict):
    examples = [Example((f"a {row}", "b"), label=int(row < positives)) for row in range(100)]
    predictions = [int(row < hits or positives <= row < positives + false_alarms) for row in range(100)]
    score = score_predictions(find_task("qqp"), Split("dev", examples, 100), predictions)
    verdicts = [str(item) for item in score_report(score) if "better than" in str(item)]
    assert verdicts == ([verdict] if verdict else [])
