import zipfile
from importlib import metadata

import pytest

from anycomm.plugin._entry_points import installed

POINTS = """\
[console_scripts]\r
other = elsewhere:main\r
\r
[anycomm]\r
# old = gone\r
plain=os.path\r
member = os:path [extra]\r
[later]\r
ignored = os\r
"""


def the_standard_librarys():
    points = metadata.entry_points(group="anycomm")
    return sorted((point.dist.name, point.name, point.value) for point in points)


@pytest.mark.parametrize("zipped", [False, True])
def test_it_finds_what_importlib_finds(tmp_path, monkeypatch, zipped):
    for version in ("1.0", "2.0"):  # the second shadows the first
        folder = tmp_path / version / f"my_plugin-{version}.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: My.Plugin\nVersion: {version}\n")
        (folder / "entry_points.txt").write_text(POINTS.replace("plain", f"v{version[0]}"))
        place = folder.parent
        if zipped:
            place = tmp_path / f"{version}.zip"
            with zipfile.ZipFile(place, "w") as archive:
                for file in folder.iterdir():
                    archive.write(file, file.relative_to(folder.parent))
        monkeypatch.syspath_prepend(place)
    assert sorted(installed()) == the_standard_librarys()
    ours = {point.name: point.load() for point in installed() if point.distribution == "My.Plugin"}
    assert ours == dict.fromkeys(["v2", "member"], __import__("os").path)
