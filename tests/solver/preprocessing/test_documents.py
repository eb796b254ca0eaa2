import io

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import kernmill
from kernmill_solver.common.errors import InputError
from kernmill_solver.preprocessing import documents
from kernmill_solver.readers import read_dataframe
from tests.solver.local_jobs import has_warning
from tests.solver.model.helpers import edit_model_file, serialize_model
from tests.solver.preprocessing.helpers import build_training_set, train_and_reload


def make_reviews(n_rows=80, seed=0):
    """Return texts in which only the order of two words gives the label."""
    rng = np.random.default_rng(seed)
    y = rng.random(n_rows) < 0.5
    words = rng.choice(["Tea", "größer", "don't", "I", "box,", "42"], (n_rows, 6))
    texts = [
        f"{' '.join(row)} name{seed}x{index} {'good not bad' if label else 'bad not good'}!"
        for index, (row, label) in enumerate(zip(words, y, strict=True))
    ]
    return pd.DataFrame({"review": texts, "y": y})


def test_encoding_matches_scikit_learn():
    frame, test = make_reviews(), make_reviews(10, seed=1)
    training_set = build_training_set(frame)
    encoder = training_set.features.encoder
    reference = TfidfVectorizer(
        token_pattern=r"\w+(?:'\w+)?", ngram_range=(1, 2), min_df=2, sublinear_tf=True
    ).fit(frame.review)
    terms = [output.level for output in encoder.generated_columns]
    assert terms == reference.get_feature_names_out().tolist()
    test.loc[:1, "review"] = [None, "unknown"]
    actual, _ = encoder.transform(read_dataframe(test, training_set.job.data.table.schema))
    expected = reference.transform(test.review.fillna(""))
    np.testing.assert_allclose(actual.toarray(), expected.toarray(), atol=1e-14)


def test_vocabulary_is_bounded_by_frequency(monkeypatch):
    monkeypatch.setattr(documents, "MAX_TERMS", 3)
    encoder = build_training_set(make_reviews()).features.encoder
    assert [output.level for output in encoder.generated_columns] == ["bad", "good", "not"]


def test_model_reads_raw_text_and_stores_no_unique_word():
    model, test = train_and_reload(make_reviews(), "linear"), make_reviews(20, seed=1)
    rows = [{"review": text} for text in test.review]
    assert model.predict_rows(rows).predictions.tolist() == test.y.tolist()
    assert b"name0x" not in serialize_model(model)
    with pytest.raises(InputError, match="free text from 'review'"):
        model.to_onnx()


def test_text_beside_other_columns_is_sparse_and_needs_robust_or_its_name():
    frame = make_reviews().assign(x=np.linspace(0, 1, 80) ** 2, plan=["a", "b"] * 40)
    frame["title"] = make_reviews(seed=2).review
    training_set = build_training_set(frame)
    encoder = training_set.features.encoder
    assert encoder.document_features == ["review", "title"]
    for name in encoder.document_features:
        block = training_set.X[:, encoder.get_output_indices([name])]
        np.testing.assert_allclose(block.power(2).sum(axis=1), 1)
    assert has_warning(train_and_reload(frame, "linear"), "'review', 'title' are left out")
    named = build_training_set(frame, kernels=[{"type": "linear", "columns": ["x", "title"]}])
    assert named.features.encoder.document_features == ["title"]


def test_texts_without_a_shared_word_give_one_zero_column():
    texts = [f"a{row} b{row} c{row}" for row in range(30)]
    X = build_training_set(pd.DataFrame({"note": texts, "y": [0, 1] * 15})).X
    assert (X.shape, X.nnz) == ((30, 1), 0)


@pytest.mark.parametrize("corrupt", [lambda idf: idf[1:], lambda idf: idf * 0])
def test_corrupt_idf_is_rejected(corrupt):
    def edit(header, arrays):
        arrays["encoder/tfidf/idf"] = corrupt(arrays["encoder/tfidf/idf"])

    content = serialize_model(train_and_reload(make_reviews(), "linear"))
    with pytest.raises(InputError, match="preprocessing is corrupt"):
        kernmill.load(io.BytesIO(edit_model_file(content, edit).getvalue()))
