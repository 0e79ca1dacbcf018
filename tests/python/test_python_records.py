"""Rows of a table as Python's own objects, which must do what their frame does."""

import numpy as np
import onnxfit
import pandas as pd
import pytest
from language_support import encoder


@pytest.mark.parametrize("is_mixed", [False, True])
def test_records_and_single_rows_are_answered_as_their_frame_is(tmp_path, is_mixed):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(60, 3)), columns=["a", "b", "price"])
    if is_mixed:
        frame.insert(0, "town", random.choice(["Ulm", "Köln", None], 60))
        frame.insert(0, "day", pd.date_range("2024-01-01", periods=60))
        frame.loc[::3, "a"], frame.loc[1, "day"] = np.nan, pd.NaT
    options = dict(target="price", steps=3, progress=False)
    model = onnxfit.train(frame, out=tmp_path / "frame", **options).last_model
    records, new = frame.to_dict("records"), frame.drop(columns="price").iloc[:4, ::-1]
    assert onnxfit.evaluate(model, records) == pytest.approx(onnxfit.evaluate(model, frame))

    def values(inputs, model=model):
        return [row["value"] for row in onnxfit.predict(model, inputs)]

    expected = values(new)
    assert values(new.to_dict("records")) == pytest.approx(expected)
    assert values(new.iloc[0]) == values(new.iloc[0].to_dict()) == pytest.approx(expected[:1], abs=1e-5)
    if is_mixed:
        other = onnxfit.train(records, out=tmp_path / "records", **options).last_model
        assert values(new, other) == pytest.approx(expected)
    else:
        assert values(new.to_dict("list")) == pytest.approx(expected)


def test_texts_may_be_a_series(tmp_path):
    model = encoder(tmp_path, "BertForSequenceClassification")[2]
    texts = ["why is my visa pin", "chip"]
    assert onnxfit.predict(model, pd.Series(texts)) == onnxfit.predict(model, {"text": texts})
    assert len(onnxfit.predict(model, pd.Series(texts, pd.Index(["a", "b"], name="id")))) == 2
    with pytest.raises(onnxfit.InputError, match="a row or a column"):
        onnxfit.predict(model, pd.Series(texts, ["a", "b"]))
