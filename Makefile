PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CLUSTER ?= /tmp/batchyard-cluster-$(shell id -u)
WHEELS := dist/gpu-wheels
GPU_PYTHON ?= 3.12
SLURM_PACKAGES := slurm-wlm slurmdbd munge mariadb-server iproute2
TEST_PACKAGES := openssh-server openssh-client rsync lmod chromium chromium-driver fonts-dejavu-core
TEX_PACKAGES := texlive-latex-recommended poppler-utils

.PHONY: run setup test test-all test-fast story lint docs gpu-wheels slurm test-tools system-packages tex cluster cluster-down constraints

# The main job.
run: setup
	$(BIN)/python main.py action=training experiment=mt-train

setup: $(VENV)/.installed

# torch goes first: DeepSpeed's build looks for it, and a torch that is already there for your GPUs is kept.
# TorchRec asks for FBGEMM's CUDA build by name; the dev extra brings the CPU build.
$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable '.[dev]'
	$(PIP) --no-deps torchrec==1.8.0
	touch $@

# A whole project with the installed package, on the test cluster shaped like Leonardo and like MareNostrum 5.
story: setup system-packages
	$(BIN)/pytest --numprocesses 2 tests/test_story.py

# The tests run offline, so the model is fetched first. They start thousands of commands, which would each compile the
# source under PYTHONDONTWRITEBYTECODE. Three run at a time, because many of them wait for Slurm.
test: CHOSEN := not slowest
test-all: tex
test test-all: setup slurm test-tools
	$(BIN)/hf download --quiet HuggingFaceTB/SmolLM2-135M --include '*.json' --include '*.txt' --include '*.safetensors'
	$(BIN)/python -m compileall -q batchyard data_tools evaluation hpc_tech slurm training
	$(BIN)/pytest --numprocesses 3 --dist worksteal -ra -m '$(CHOSEN)'

test-fast: setup
	$(BIN)/pytest -m 'not slow' --numprocesses 2

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/shellcheck slurm/minicluster.sh .ci/run

docs: setup
	$(BIN)/python docs/keys.py > docs/keys.md

# What `doctor --gpu` needs on a Linux machine that has torch and no network. TRL also needs the last two that are left
# out, which are large; it is timed where the machine has them. Liger makes TRL faster, and needs only torch's Triton.
gpu-wheels: setup
	rm -rf $(WHEELS) && mkdir -p $(WHEELS)
	printf '%s\n' pip uv torch numpy pandas pyarrow > $(WHEELS)/left-out.txt
	$(BIN)/uv pip compile --quiet pyproject.toml --extra deepspeed --extra benchmarks --constraints constraints.txt \
		--excludes $(WHEELS)/left-out.txt --python-version $(GPU_PYTHON) --python-platform linux -o $(WHEELS)/pins.txt
	$(BIN)/python -m pip download --quiet --no-deps --dest $(WHEELS) --python-version $(GPU_PYTHON) \
		$(foreach tag,manylinux_2_28 manylinux2014,--platform $(tag)_x86_64) -r $(WHEELS)/pins.txt liger-kernel==0.8.7
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir $(WHEELS) $(WHEELS)/*.tar.gz .
	rm $(WHEELS)/*.tar.gz $(WHEELS)/*.txt
	du -sh $(WHEELS)

# $(call debian,PACKAGES)
debian = @if dpkg --status $(1) >/dev/null 2>&1; then true; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(1); \
	else echo "Some tests will skip. On Debian or Ubuntu: sudo apt-get install $(1)"; fi

slurm:
	$(call debian,$(SLURM_PACKAGES))

test-tools: system-packages $(VENV)/apptainer $(VENV)/amdsmi

# After Slurm's, since apt runs once at a time.
system-packages: slurm
	$(call debian,$(TEST_PACKAGES))

tex: system-packages
	$(call debian,$(TEX_PACKAGES))

$(VENV)/apptainer: | setup
	@if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $@) --override-channels --channel conda-forge apptainer; \
	else echo "The container tests will skip: they need apptainer, or micromamba to install it."; fi

# Off Python's path, since a version that does not match ROCm breaks torch's import on AMD's machines.
$(VENV)/amdsmi: | setup
	$(PIP) --no-deps --target $@ amdsmi==7.0.2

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
