"""Explain one prediction: the effect of removing each word, and the nearest training examples."""

from dataclasses import replace
from math import prod
from typing import cast

import regex
import torch

from gptcli.classifier.features import FeatureExtractor
from gptcli.data.tasks.examples import Example, Label, Schema
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.rows import spell_label
from gptcli.results import Neighbour, WordEffect
from gptcli.scoring.predictions import Prediction, Predictor

MAX_CANDIDATES = 200  # training examples that the model reads in order to find the nearest
_NEIGHBOURS = 5


def word_effects(example: Example, prediction: Prediction, predictor: Predictor) -> list[WordEffect]:
    """Predict again without each word in turn (occlusion), and return how far the prediction's score falls."""
    parts, count = [*example.texts, *example.choices], len(example.texts)
    words, shortened = [], []
    for part, text in enumerate(parts):
        pieces = regex.split(r"(?w)\b", text)  # Unicode's word boundaries, which also serve scripts without spaces
        for index in (index for index, piece in enumerate(pieces) if piece.strip()):
            before, after = "".join(pieces[:index]), "".join(pieces[index + 1 :])
            words.append({"text": pieces[index], "space": before[len(before.rstrip()) :], "part": part})
            rest = (before if after[:1].isalnum() else before.removesuffix(" ")) + after  # leaves no stray space
            changed = (*parts[:part], rest.strip(), *parts[part + 1 :])
            shortened.append(replace(example, texts=changed[:count], choices=changed[count:]))
    score = _score(prediction.value, prediction)
    without = [_score(prediction.value, other) for other in predictor(shortened, "Removing each word").answers]
    return [WordEffect(**word, effect=score - other, without=other) for word, other in zip(words, without, strict=True)]


def _score(label: Label, prediction: Prediction) -> float:
    """Return the probability of a class or of a whole set of labels or, in regression, the predicted value."""
    if isinstance(label, tuple):
        return prod(p if applies else 1 - p for p, applies in zip(prediction.probabilities, label, strict=True))
    return prediction.probabilities[int(label)] if prediction.probabilities else cast(float, prediction.value)


def nearest_examples(example: Example, train: list[Example], schema: Schema, predictor: Predictor) -> list[Neighbour]:
    """Return the nearest training examples, by the centred cosine similarity of the vectors that the head reads."""
    if len(train) > MAX_CANDIDATES:  # the model would take minutes to read them all, so TF-IDF makes a shortlist
        from sklearn.feature_extraction.text import TfidfVectorizer

        texts = ["\n".join(one.texts + one.choices)[:2000] for one in (example, *train)]
        grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True).fit_transform(texts)
        overlap = (grams[1:] @ grams[0].T).toarray()[:, 0]
        train = [train[index] for index in (-overlap).argsort(kind="stable")[:MAX_CANDIDATES]]
    inputs = Inputs([example, *train], schema.format, predictor.tokenizer, predictor.max_length, predictor.long_text)
    vectors = torch.stack([sequences.mean(dim=0) for sequences in FeatureExtractor(predictor, inputs).vectors()])
    vectors -= vectors[1:].mean(dim=0)  # all hidden states share a large component, which would swamp the cosine
    pairs = zip(train, torch.cosine_similarity(vectors[1:], vectors[:1]).tolist(), strict=True)
    return [
        Neighbour(text="\n".join(one.texts + one.choices), label=spell_label(schema, one, one.label), similarity=value)
        for one, value in sorted(pairs, key=lambda pair: -pair[1])[:_NEIGHBOURS]
        if one.label is not None
    ]
