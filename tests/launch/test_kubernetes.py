"""The manifest fits the published schema, and its commands survive what a cluster does to pods. No cluster runs it."""

import signal

import kubernetes_validate
import pytest
import yaml

from tests.cases import assert_matches_reference
from tests.harness import ROOT, TOKEN
from tests.launch.engines import MIDDLE, Pauses, paused

MANIFEST = (ROOT / "deploy" / "kubernetes.yaml").read_text()
OBJECTS = list(yaml.safe_load_all(MANIFEST.replace("token: ''", f"token: '{TOKEN}'")))
SECRET, CLAIM, SERVICE, SERVER, WORKERS = OBJECTS


def validate(document):
    kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), strict=True)


def test_the_manifest_fits_the_published_schema():
    for document in OBJECTS:
        validate(document)
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(WORKERS | {"spec": WORKERS["spec"] | {"replicas": 2}})


def test_the_service_and_the_volume_belong_to_the_server():
    selected = [
        SERVICE["spec"]["selector"].items() <= job["spec"]["template"]["metadata"]["labels"].items()
        for job in (SERVER, WORKERS)
    ]
    assert selected == [True, False]
    pod = SERVER["spec"]["template"]["spec"]
    assert pod["volumes"][0]["persistentVolumeClaim"]["claimName"] == CLAIM["metadata"]["name"]
    assert pod["containers"][0]["workingDir"] == pod["containers"][0]["volumeMounts"][0]["mountPath"]


def test_sigterm_makes_a_worker_hand_back_its_share_and_the_server_checkpoint(lab, lan):
    hosts = lan(3).hosts

    def pod(job, host):
        (container,) = job["spec"]["template"]["spec"]["containers"]
        program, *words, _ = container["command"]
        service = f"{hosts[0].ip}:{SERVICE['spec']['ports'][0]['port']}"
        words = [service if word == SERVICE["metadata"]["name"] else word for word in words]
        secrets = {SECRET["metadata"]["name"]: SECRET["stringData"]}
        references = {each["name"]: each["valueFrom"]["secretKeyRef"] for each in container["env"]}
        env = {name: secrets[reference["name"]][reference["key"]] for name, reference in references.items()}
        return lab.start(program, *words, *Pauses.argv(), env=env, host=host)

    server, leaver = pod(SERVER, hosts[0]), pod(WORKERS, hosts[1])
    paused(lab, 1, lambda: server.output + leaver.output)
    stayer = pod(WORKERS, hosts[2])
    server.wait_for(r"\(2 connected\)")
    leaver.signal(signal.SIGTERM)
    assert leaver.wait() == 128 + signal.SIGTERM
    server.wait_for(r"\) left")
    paused(lab, 2, lambda: server.output + stayer.output)

    server.signal(signal.SIGTERM)
    assert server.wait() == 128 + signal.SIGTERM
    (lab.folder / "go").touch()
    assert f"epoch 1, version {MIDDLE}." in pod(SERVER, hosts[0]).finish()
    stayer.finish()
    assert_matches_reference(lab, Pauses)
