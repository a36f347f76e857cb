PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CLUSTER ?= /tmp/batchyard-cluster-$(shell id -u)
SLURM_PACKAGES := slurm-wlm slurmdbd munge mariadb-server iproute2

.PHONY: run setup test test-fast lint slurm cluster cluster-down constraints

# The main job.
run: setup
	$(BIN)/python main.py action=training experiment=mt-train

setup: $(VENV)/.installed

# torch goes first: DeepSpeed's build looks for it, and a torch that is already there for your GPUs is kept.
$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable '.[dev]'
	touch $@

# The tests run offline, so the model is fetched first. Three at a time, because many of them wait for Slurm.
test: setup slurm
	$(BIN)/hf download --quiet HuggingFaceTB/SmolLM2-135M --include '*.json' --include '*.txt' --include '*.safetensors'
	$(BIN)/pytest --numprocesses 3 --dist worksteal -ra

test-fast: setup
	$(BIN)/pytest -m 'not slow' --numprocesses 2

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/shellcheck slurm/minicluster.sh .ci/run

slurm:
	@if dpkg --status $(SLURM_PACKAGES) >/dev/null 2>&1; then true; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(SLURM_PACKAGES); \
	else echo "Slurm cannot be installed from here. On Debian or Ubuntu: sudo make slurm"; fi

# A four-node Slurm on this machine, to try things on.
cluster: slurm
	@slurm/minicluster.sh up $(CLUSTER)
	@echo 'To use it in this shell: eval "$$(slurm/minicluster.sh env $(CLUSTER))"'

cluster-down:
	slurm/minicluster.sh down $(CLUSTER)
	rm -rf $(CLUSTER)

# Pin what is installed now. torch is pinned without its build, so that any accelerator's will do.
constraints:
	$(BIN)/python -m pip freeze --all --exclude-editable --exclude pip | sed 's/+.*//' > constraints.txt
