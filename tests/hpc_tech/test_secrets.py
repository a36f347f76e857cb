"""What counts as a credential, and the seal that takes it to a job. Every value here is made up."""

import json
import os
import subprocess
import sys

import pytest

from batchyard.hpc_tech import secrets
from batchyard.spec.cluster import ClusterSpec
from batchyard.spec.secrets import is_credential

RANDOM = "m4de0up1f0r2th1s3t3st4only"
URL = f"postgresql://me:{RANDOM}@127.0.0.1/db"
NAMES = """AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN OPENAI_API_KEY GITHUB_TOKEN MLFLOW_TRACKING_PASSWORD SERVING_API_KEY
PGPASSWORD MYSQL_PWD GCP_CREDENTIALS DEPLOY_PRIVATE_KEY AZURE_STORAGE_CONNECTION_STRING AZURE_STORAGE_KEY DB_PASS
AZURE_CLIENT_SECRET OPENAI_KEY HF_TOKEN_WRITE GPG_PASSPHRASE npm_config__authToken SECRET_KEY_BASE API_KEY_2"""
HARMLESS = {
    "TOKENIZERS_PARALLELISM": "false",
    "HF_TOKEN_PATH": f"/absent/{RANDOM}",
    "DB_PASSWORD_FILE": "password.txt",
    "GOOGLE_APPLICATION_CREDENTIALS": "/absent/key.json",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "EOS_TOKEN": "<|endoftext|>",
    "MAX_TOKENS": "100000000",
    "SORT_KEY": "length",
    "PWD": "/absent/folder",
    "SSH_AUTH_SOCK": "/absent/agent.1",
    "REMOTE": "ssh://git@127.0.0.1:22/a@b",
    "https_proxy": "http://127.0.0.1:3128",
}


def test_credentials_are_told_from_harmless_variables():
    plain = dict.fromkeys(NAMES.split(), RANDOM) | {"DATABASE_URL": URL, "https_proxy": "http://me:pw@127.0.0.1"}
    plain |= {"STORE": f"AccountName=a;AccountKey={RANDOM}", "AWS_SECRET_KEY": f"/{RANDOM}/+"}
    assert [name for name, value in plain.items() if not is_credential(name, value)] == []
    assert [name for name, value in HARMLESS.items() if is_credential(name, value)] == []


def run_job(folder, seal, env, line):
    seal.write(folder)
    saved = {name: value for name, value in (env | seal.variables).items() if value is not None}
    script = "\n".join(["set -eu", *secrets.UNSEALING_LINES, line])
    done = subprocess.run(["bash", "-c", script], cwd=folder, env=saved, stdout=subprocess.PIPE, text=True, timeout=20)
    return saved, done.stdout


def test_a_job_gets_every_value_as_it_was_and_prints_none(tmp_path, monkeypatch):
    hidden = {
        "MINE": "listed-value",
        "HF_TOKEN": "a 'b' \"c\" $(touch bad) \\n * & č",
        "DEPLOY_PRIVATE_KEY": f"first line of it\n{RANDOM[::-1]}\n",
        "DATABASE_URL": URL,
        "GITHUB_TOKEN": RANDOM,
        "HEADER": f"Bearer {RANDOM}",
    }
    kept = {"SLURM_JWT": "for.sbatch.itself", "HF_TOKEN_PATH": "/absent/token"}
    env = hidden | kept | {"api-key": "not-for-bash"}
    seal = secrets.seal(ClusterSpec(secrets=["MINE"], software={"container": {"image": "a.sif"}}), env)
    dump = f"{sys.executable} -c 'import json, os; print(json.dumps(dict(os.environ)))' >seen"
    saved, said = run_job(tmp_path, seal, env, f'{dump}; true & wait; echo "$HF_TOKEN $DEPLOY_PRIVATE_KEY$HEADER" >&2')
    assert saved.keys() == {*kept, secrets.KEY_VARIABLE}
    assert (
        json.loads((tmp_path / "seen").read_text()).items() >= (hidden | {"APPTAINERENV_MINE": "listed-value"}).items()
    )
    assert said == "$HF_TOKEN $DEPLOY_PRIVATE_KEY\n$DEPLOY_PRIVATE_KEY\n$HEADER\n"
    assert RANDOM not in seal.script
    monkeypatch.setenv(secrets.KEY_VARIABLE, saved[secrets.KEY_VARIABLE])
    assert secrets.unseal(tmp_path)["api-key"] == "not-for-bash"


def test_another_seals_key_sets_nothing(tmp_path):
    one, other = (secrets.seal(ClusterSpec(), {"A_TOKEN": RANDOM}) for _ in range(2))
    assert run_job(tmp_path, secrets.Seal(one.script, other.variables), {}, 'echo "${A_TOKEN-unset}"')[1] == "unset\n"


@pytest.mark.parametrize(
    ("export", "passed"), [("NONE", ""), ("A_TOKEN,X=1", "A_TOKEN"), ("ALL,X=1", "A_TOKEN B_TOKEN")]
)
def test_what_sbatch_would_not_export_stays_out(tmp_path, monkeypatch, export, passed):
    seal = secrets.seal(ClusterSpec(sbatch={"export": export}), dict.fromkeys(["A_TOKEN", "B_TOKEN", "HF_TOKEN"], "xy"))
    seal.write(tmp_path)
    monkeypatch.setenv(secrets.KEY_VARIABLE, seal.variables[secrets.KEY_VARIABLE])
    assert secrets.unseal(tmp_path).keys() == {"HF_TOKEN", *passed.split()}


def test_a_urls_password_is_filtered_alone_and_refused_in_a_spec(cli, run_here, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", URL)
    # A password that is a plain word is no reason to refuse a spec that has the word.
    monkeypatch.setenv("PGPASSWORD", "postgres")
    run = run_here("action=command", "command.line=echo $DATABASE_URL | cut -d: -f3; : postgres")
    assert (run / "attempts/1/rank-0.log").read_text() == "$DATABASE_URL:password@127.0.0.1/db\n"
    refusal = cli("action=command", "command.line=true", f"env.DB=mysql://a:{os.urandom(6).hex()}@b", status=2)
    assert "a secret would be written" in refusal.stderr
