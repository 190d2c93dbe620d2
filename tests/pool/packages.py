"""Small packages, the folders that machines have them in, and an index of the tests' own."""

import json
import zipfile

INDEX = """
    import functools, http.server, os, time

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            print("asked for", self.path, flush=True)
            while os.path.exists("index-hangs"):
                time.sleep(0.02)
            super().do_GET()

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), functools.partial(Handler, directory="index"))
    print("listening", flush=True)
    server.serve_forever()
"""
USES_THE_INDEX = {"UV_DEFAULT_INDEX": "http://127.0.0.1:8000/", "UV_HTTP_RETRIES": 0, "UV_PYTHON_DOWNLOADS": "never"}


def contents(name, version, code, requires=()):
    about = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = {
        f"{name}/__init__.py": code,
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    return files | {f"{about}/RECORD": "".join(f"{each},,\n" for each in (*files, f"{about}/RECORD"))}


def install(folder, name, version, code, requires=(), *, from_folder=False):
    """Returns what to put on PYTHONPATH."""
    files = contents(name, version, code, requires)
    if from_folder:
        files[f"{name}-{version}.dist-info/direct_url.json"] = json.dumps({"url": "file:///lab/code", "dir_info": {}})
    for path, text in files.items():
        (file := folder / "site-packages" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return folder / "site-packages"


def publish(lab, name, version, code, requires=()):
    (folder := lab.folder / "index" / name).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in contents(name, version, code, requires).items():
            wheel.writestr(path, text)


def start_index(lab, host):
    index = lab.start("python", lab.script(INDEX, "index.py"), host=host)
    index.wait_for("listening")
    return index


def listing(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}
