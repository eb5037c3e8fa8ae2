import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf

from gptcli import api
from tests.stock_models import save_decoder
from tests.support import MICRO, THINGS, error_of, run, run_json, sets, write_rows, write_task

TEXT = "the cat is good. the dog was grim."
AWKWARD = "</script><img src=x onerror=document.title=1> <|endoftext|> 👨‍👩‍👧 e\u0332 東京\n مرحبا بكم"
QUICK = ["--steps", 2]


def finetune(pretrained, kind, *flags):
    file = write_task("train.csv", kind, 40)
    return run_json("finetune", "--train", file, "--model", pretrained, *QUICK, *flags)["out"]


def assert_agrees_with_transformers(found, folder):
    ids = torch.tensor([[token["id"] for token in found["tokens"]]])
    reference = hf.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        expected = reference(ids, output_attentions=True)
    losses = torch.nn.functional.cross_entropy(expected.logits[0, :-1], ids[0, 1:], reduction="none")
    assert [token["loss"] for token in found["tokens"]] == [
        None,
        *(pytest.approx(x, abs=1e-4) for x in losses.tolist()),
    ]
    torch.testing.assert_close(torch.tensor(found["attention"]), torch.cat(expected.attentions), atol=1e-5, rtol=0)
    likeliest = expected.logits[0].softmax(-1).topk(5)
    assert [[one["id"] for one in token["next"]] for token in found["tokens"]] == likeliest.indices.tolist()
    probabilities = [[one["probability"] for one in token["next"]] for token in found["tokens"]]
    torch.testing.assert_close(torch.tensor(probabilities), likeliest.values, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("family", "adds_start"), [("gpt2", False), ("llama", True)])
def test_losses_and_attention_agree_with_eager_attention_in_transformers(tmp_path, family, adds_start):
    config = {"num_hidden_layers": 2, "num_key_value_heads": 1}
    folder = save_decoder(tmp_path / family, family, config=config, adds_start=adds_start)
    found = run_json("inspect", folder, TEXT)
    assert [token["id"] for token in found["tokens"]] == hf.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    assert_agrees_with_transformers(found, folder)


def test_the_terminal_json_and_the_api_show_the_same(pretrained):
    found = run_json("inspect", pretrained, TEXT)
    assert api.inspect(pretrained, TEXT).as_json() == found
    worst = max(found["tokens"][1:], key=lambda token: token["loss"])
    rows = [line for line in run("inspect", pretrained, TEXT).stdout.splitlines() if line.startswith('"')]
    assert any(row.startswith(json.dumps(worst["text"])) and f"{worst['loss']:.2f}" in row for row in rows)
    assert "Likeliest next tokens" in run("inspect", pretrained, "the").stdout  # one token has no loss


@pytest.mark.parametrize("text", ["<|endoftext|> 👨‍👩‍👧", "東京 مرحبا\n\t x ", "a\ufffd b\ufffd"])
def test_the_tokens_spell_the_text_even_where_a_character_is_split(pretrained, text):
    spellings = [token["text"] for token in run_json("inspect", pretrained, text)["tokens"]]
    assert "".join(spellings) == text and "" in spellings


def test_word_pieces_are_spelt_with_their_spaces(tmp_path):
    folder = save_decoder(tmp_path / "model", metaspace=True)
    assert "".join(token["text"] for token in run_json("inspect", folder, TEXT)["tokens"]) == TEXT


def test_an_lstm_has_losses_and_says_why_it_has_no_attention(corpus):
    run("pretrain", corpus, *MICRO, *sets(backbone="lstm", lstm_units=16), *QUICK, "--out", "lstm")
    found = run_json("inspect", "lstm", TEXT, "--out", "page.html")
    assert found["attention"] is None and found["tokens"][1]["loss"] > 0
    page = Path("page.html").read_text(encoding="utf-8")
    assert "such as an LSTM" in page and 'id="heads"' not in page


@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_other_recurrent_models_have_no_attention_either(tmp_path, family):
    found = run_json("inspect", save_decoder(tmp_path / family, family, config={"num_hidden_layers": 2}), TEXT)
    assert found["attention"] is None and "recurrent" in found["notes"][0] and found["tokens"][1]["loss"] > 0


@pytest.fixture(scope="module")
def planted(pretrained, tmp_path_factory):
    """A classifier of texts in which one word, at a random place, decides the class."""
    folder, rng, rows = tmp_path_factory.mktemp("planted"), random.Random(0), []
    for number in range(300):
        words = rng.choices(THINGS, k=rng.randrange(3, 7))
        words.insert(rng.randrange(len(words) + 1), "grim" if number % 2 else rng.choice(THINGS))
        rows.append({"text": " ".join(["the", *words]), "label": "R&amp;D" if number % 2 else "plain"})
    file = write_rows(folder / "planted.csv", rows)
    run("finetune", "--train", file, "--model", pretrained, "--lr", 2e-3, "--steps", 100, "--out", folder / "run")
    return folder / "run"


@pytest.mark.parametrize("text", ["the grim cat dog mill", "the song road grim boat", "the dog dog cat grim"])
def test_the_word_that_decides_the_class_has_the_largest_effect(planted, text):
    found = run_json("inspect", planted, text)
    effects = {word["text"]: word["effect"] for word in found["words"]}
    assert found["prediction"] == "R&amp;D"
    assert effects.pop("grim") > 0.5 > 5 * max(map(abs, effects.values()))


def test_probabilities_and_effects_are_those_that_predict_gives(classifier):
    found = run_json("inspect", classifier, " the (cat) was bad. 東京\r\n")
    assert [word["text"] for word in found["words"]] == ["the", "(", "cat", ")", "was", "bad", ".", "東", "京"]
    assert "".join(word["space"] + word["text"] for word in found["words"]) == "the (cat) was bad. 東京"
    texts = {None: "the (cat) was bad. 東京", 0: "(cat) was bad. 東京", 1: "the cat) was bad. 東京"}
    texts |= {4: "the (cat) bad. 東京", 5: "the (cat) was. 東京", 7: "the (cat) was bad. 京"}
    whole, *shortened = api.predict(classifier, [*texts.values()], probabilities=True).predictions
    assert found["prediction"] == whole["prediction"]
    for one in found["classes"]:
        assert one["probability"] == pytest.approx(whole[f"probability_{one['text']}"], abs=1e-5)
    column = f"probability_{found['prediction']}"
    for index, row in zip([*texts][1:], shortened, strict=True):
        assert found["words"][index]["effect"] == pytest.approx(whole[column] - row[column], abs=1e-5)


def test_a_pair_is_shown_between_the_papers_task_tokens(pretrained):
    out = finetune(pretrained, "entailment", "--method", "paper")
    found = run_json("inspect", out, "the cat", "is good")
    assert found["inputs"] == ["<|start|>the cat<|delimiter|>is good<|extract|>"]
    assert all((token["loss"] is None) == token["text"].startswith("<|") for token in found["tokens"])
    assert [(word["text"], word["part"]) for word in found["words"]] == [("the", 0), ("cat", 0), ("is", 1), ("good", 1)]
    assert run_json("inspect", out, "--text", "the cat", "--text", "is good") == found
    assert "reads 2 text(s), and was given 1" in error_of("inspect", out, "the cat")


def test_a_classifier_without_its_top_layers_has_no_token_losses(pretrained):
    found = run_json("inspect", finetune(pretrained, "classification", *sets(keep_layers=1)), TEXT)
    assert all(token["loss"] is None and not token["next"] for token in found["tokens"])
    assert len(found["attention"]) == 1 and "top layers" in found["notes"][0]


def test_multiple_choice_takes_a_row_of_a_file_and_shows_the_predicted_answers_sequence(pretrained):
    out = finetune(pretrained, "multiple-choice")
    predictions = api.predict(out, Path("train.csv"), probabilities=True).predictions
    row = next(number for number, one in enumerate(predictions, 1) if one["prediction"] != "A" and number > 1)
    found, expected = run_json("inspect", out, "--file", "train.csv", "--row", row), predictions[row - 1]
    assert found["prediction"] == expected["prediction"] and len(found["inputs"]) == 3
    assert found["confidence"] == pytest.approx(expected["confidence"], abs=1e-5)
    assert "".join(token["text"] for token in found["tokens"]) == found["inputs"]["ABC".index(found["prediction"])]
    assert {word["part"] for word in found["words"]} == {0, 1, 2, 3, 4}
    assert "--file" in error_of("inspect", out, "the cat")
    assert "no text in row 41" in error_of("inspect", out, "--file", "train.csv", "--row", 41)


def test_in_regression_an_effect_is_the_change_in_the_predicted_number(pretrained):
    out = finetune(pretrained, "regression")
    found = run_json("inspect", out, "the cat is good", "the dog", "--out", "page.html", "--precision", "fp32")
    pairs = ["the cat is good", "the dog", "the cat is", "the dog"]
    whole, shortened = (row["prediction"] for row in api.predict(out, text=pairs, precision="fp32").predictions)
    assert found["prediction"] == pytest.approx(whole) and found["classes"] == []
    assert found["words"][3]["effect"] == pytest.approx(whole - shortened, abs=1e-4) and whole != shortened


def test_with_several_labels_an_effect_is_the_change_in_the_probability_of_the_whole_set(pretrained):
    rows = [{"text": f"the {a} is {b}", "labels": f"{a};{b}"} for a in THINGS[:3] for b in THINGS[3:]] * 4
    file = write_rows(
        "sets.csv", [row | {"text": f"{row['text']} {'very ' * (n // 9)}good"} for n, row in enumerate(rows)]
    )
    out = run_json("finetune", "--train", file, "--multi-label", "--model", pretrained, *QUICK)["out"]
    found = run_json("inspect", out, "the cat is mill")
    (shortened,) = api.predict(out, ["the is mill"], probabilities=True).predictions
    chances = {name: shortened[f"probability_{name}"] for name in THINGS}
    expected = math.prod(p if name in found["prediction"] else 1 - p for name, p in chances.items())
    assert found["words"][1]["without"] == pytest.approx(expected, abs=1e-5)


def test_a_text_over_the_limit_is_refused_before_the_weights_are_read(pretrained, classifier, tmp_path, monkeypatch):
    roomy = save_decoder(tmp_path / "roomy", config={"max_position_embeddings": 1024})
    monkeypatch.setattr("gptcli.runs.models.StoredModel.weights", lambda self: pytest.fail("read the weights"))
    for model, limit in ((pretrained, 48), (classifier, 48), (roomy, 256)):
        assert f"to {limit}. Shorten the text" in error_of("inspect", model, "the cat " * 200)


def test_bad_arguments_are_refused_and_no_file_is_replaced(pretrained):
    Path("notes.html").write_text("mine")
    assert "--overwrite" in error_of("inspect", pretrained, TEXT, "--out", "notes.html")
    assert Path("notes.html").read_text() == "mine"
    assert ".html" in error_of("inspect", pretrained, TEXT, "--out", "page.csv")
    assert "in quotes" in error_of("inspect", pretrained, "the", "cat")
    assert "not blank" in error_of("inspect", pretrained, " ")
    assert "--file" in error_of("inspect", pretrained, TEXT, "--row", 2)
    for out in ("notes.html", "new/folder/page.html"):
        run("inspect", pretrained, TEXT, "--out", out, "--overwrite")
        assert Path(out).read_text(encoding="utf-8").startswith("<!doctype html>")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("there is no Chromium or Chrome on PATH")
    flags = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def open_page(browser):
    """Inspect a text and open its page, which must raise no error and request nothing."""
    page, problems = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request))

    def open_(*words):
        found = run_json("inspect", *words, "--out", "page.html")
        page.goto(Path("page.html").resolve().as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        return page, found

    yield open_
    page.close()
    assert not problems


def test_a_token_and_a_head_are_selected_by_mouse_and_keyboard(open_page, pretrained):
    page, found = open_page(pretrained, TEXT)
    tokens = found["tokens"]
    page.locator("#tokens span").nth(2).click()
    assert f"Loss {tokens[2]['loss']:.2f}" in page.inner_text("#expected")
    assert page.inner_text("#expected .bar") == f"{tokens[1]['next'][0]['probability']:.1%}"
    page.keyboard.press("ArrowRight")
    assert page.text_content("#tokens [aria-selected=true]") == tokens[3]["text"]
    assert f"Loss {tokens[3]['loss']:.2f}" in page.inner_text("#expected")

    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    assert page.inner_text("#head") == "Layer 2, head 1"
    page.get_by_role("option", name="Layer 1, head 2").click()
    assert page.inner_text("#head") == "Layer 1, head 2"
    page.locator("#keys span").nth(4).click()
    shades = page.eval_on_selector_all("#keys span", "spans => spans.map(s => +s.style.getPropertyValue('--v'))")
    assert [shade**2 for shade in shades] == pytest.approx(found["attention"][0][1][4], abs=6e-4)


def test_the_page_shows_markup_emoji_and_other_scripts_as_text(open_page, tmp_path):
    page, _ = open_page(save_decoder(tmp_path / "<i>", config={"max_position_embeddings": 256}), AWKWARD)
    units = page.locator("#tokens span").all_text_contents()
    assert "".join(units) == AWKWARD.replace("\n", "↵\n") and {"👨‍👩‍👧", "e\u0332", "東", "م"} <= set(units)
    assert page.locator("img").count() == 0 and page.inner_text("h1").endswith("<i>")
    page.locator("#tokens span", has_text="東").click()
    assert page.locator("#expected table").count() == 3  # one for each byte


def test_a_classifiers_page_selects_the_deciding_word(open_page, planted):
    page, found = open_page(planted, "the song road grim boat")
    assert page.inner_text("h2") == "Prediction: R&amp;D"
    assert page.inner_text("#words [aria-selected=true]") == "grim"
    assert f"from {found['confidence']:.1%} to {found['words'][3]['without']:.1%}" in page.inner_text("#effect")
