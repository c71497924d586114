"""The conversions run where TensorFlow and tf2onnx are installed."""

import importlib.util

import numpy as np
import pytest
from support import assert_close

import kpad
from kpad.api import compile_artifact


def test_a_saved_model_and_a_tflite_file(tmp_path):
    tf = pytest.importorskip("tensorflow")
    pytest.importorskip("tf2onnx")
    random = np.random.default_rng(0)
    network = tf.Module()
    network.filters = tf.Variable(random.standard_normal((3, 3, 3, 8), "f") / 5)
    network.weights = tf.Variable(random.standard_normal((128, 10), "f") / 10)

    @tf.function(input_signature=[tf.TensorSpec([None, 8, 8, 3], name="image")])
    def classify(image):
        features = tf.nn.relu(tf.nn.conv2d(image, network.filters, 1, "SAME"))
        pooled = tf.reshape(tf.nn.max_pool2d(features, 2, 2, "VALID"), [-1, 128])
        return tf.nn.softmax(pooled @ network.weights)

    folder, lite = tmp_path / "saved model", tmp_path / "model.tflite"
    tf.saved_model.save(network, str(folder), signatures=classify)
    lite.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert())
    x = random.standard_normal((5, 8, 8, 3), "f")
    for path in (folder, lite):
        model = kpad.compile(path)
        assert_close(model.run(None, {model.inputs[0].name: x}), [classify(x).numpy()])
        assert sum(d.kernel.startswith("matmul") for d in compile_artifact(path).dispatches) == 2


def test_the_extra_is_named_where_it_is_missing(tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == "tf2onnx" else find_spec(name, *rest),
    )
    (tmp_path / "model.tflite").touch()
    with pytest.raises(kpad.Error, match=r"model\.tflite: .*kpad\[tensorflow\]"):
        kpad.compile(tmp_path / "model.tflite")
