"""Where /start_profile may write."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from redline.api.profiles import read_profile_request
from redline.engine.frontend.fields import Fields
from redline.spec.errors import RequestError
from redline.spec.messages import MAX_PROFILE_STEPS


@pytest.fixture
def root(tmp_path):
    (root := tmp_path.resolve() / "profiles").mkdir()
    (root / "link").symlink_to(tmp_path)
    return root


def read(root, **body):
    return read_profile_request(Fields(body), SimpleNamespace(profile_dir=root and str(root)))


@pytest.mark.parametrize(
    ("asked", "folder"),
    [(None, ""), ("traces", "traces"), ("a/../b/", "b"), ("{root}/17.5", "17.5"), ("~", "~")],
)
def test_output_dir_is_a_folder_under_the_profile_dir(root, asked, folder):
    start = read(root, output_dir=asked and asked.format(root=root))
    assert Path(start.path).parent == root / folder


@pytest.mark.parametrize(
    "asked",
    ["..", "a/../..", "{root.parent}", "{root}-twin", "link", "link/new", "a\0", "a/" * 600],
)
def test_a_folder_elsewhere_is_refused_and_not_made(root, asked):
    with pytest.raises(RequestError, match=r"^output_dir: "):
        read(root, output_dir=asked.format(root=root))
    assert list(root.parent.iterdir()) == [root]


@pytest.mark.parametrize("prefix", ["../a", "/a", "a\n"])
def test_a_prefix_cannot_hold_a_path(root, prefix):
    with pytest.raises(RequestError, match=r"^profile_prefix: "):
        read(root, profile_prefix=prefix)


def test_the_default_folder_is_in_the_users_own_cache(root, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(root))
    assert Path(read(None).path).parent == root / ".cache" / "redline" / "profiles"


@pytest.mark.parametrize(
    ("asked", "steps"), [(None, MAX_PROFILE_STEPS), (10**12, MAX_PROFILE_STEPS), (20, 20)]
)
def test_the_steps_are_bounded(root, asked, steps):
    assert read(root, num_steps=asked).steps == steps


def test_the_refusal_reaches_the_client_and_names_the_flag(start, root):
    server = start(profile_dir=root)
    response = server.http.post("/start_profile", json={"output_dir": str(root.parent / "17.5")})
    assert response.status_code == 400 and "--profile-dir" in response.json()["message"]
