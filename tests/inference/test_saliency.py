import numpy as np

from imgclf.data.preprocessing import Preprocessing
from imgclf.inference.classifier import Classifier
from imgclf.inference.saliency import compute_saliency_maps
from imgclf.models.network import Network
from imgclf.tasks.task import create_task
from tests.models.custom_modules import Flat


def test_saliency_peaks_at_pixel_that_increases_predicted_logit():
    kernel = np.zeros((16, 24, 2), np.float32)
    kernel[3, 20, 0] = kernel[12, 5, 1] = 1
    variables = {"params": {"Dense_0": {"kernel": kernel.reshape(-1, 2), "bias": np.zeros(2, np.float32)}}}
    preprocessing = Preprocessing((16, 24, 1), "stretch", None, (0.0,), (1.0,))
    classifier = Classifier(Network(Flat(2), (16, 24, 1)), variables, preprocessing, ("a", "b"), create_task(2))
    images = np.zeros((2, 16, 24, 1), np.uint8)
    images[:, [3, 12, 8], [20, 5, 12]] = 255
    saliency_maps = compute_saliency_maps(classifier, images, predicted=np.array([0, 1]), labels=np.array([1, 0]))
    assert [np.unravel_index(saliency.argmax(), saliency.shape) for saliency in saliency_maps] == [(3, 20), (12, 5)]
    assert saliency_maps[0, 12, 5] == saliency_maps[1, 3, 20] == 0
