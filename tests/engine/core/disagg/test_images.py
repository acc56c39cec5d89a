import pytest
from msgspec.structs import replace

from redline.spec.images import ImageSpan
from redline.spec.messages import Pixels
from tests.engine.core.disagg.test_pair import request, serve, start  # noqa: F401
from tests.pictures import SEEING, picture


@pytest.mark.slow
def test_a_pair_moves_an_images_pages_and_keeps_other_images_apart(start, tiny_model):  # noqa: F811
    settings = {"model": tiny_model(SEEING), "max_total_tokens": 16384}
    sender, receiver = start("prefill", **settings), start("decode", **settings)

    def ask(front, number, digest, port=None):
        plain, image = request(number, port, seed=0), ImageSpan(150, 10, 14, bytes([digest]))
        front.send(Pixels(image.digest, picture(14 * 8, 10 * 8, digest).tobytes()))
        return serve(front, replace(plain, sampling=replace(plain.sampling, images=(image,))))

    expected = ask(sender, 1, 1, sender.port)
    assert ask(receiver, 1, 1, sender.port) == expected
    assert ask(receiver, 2, 2) != expected
    assert (receiver.cached[1], receiver.cached[2]) == (256, 0)
