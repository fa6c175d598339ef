PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
# uv selects the interpreter that .python-version names. If uv is not on PATH, it is installed into .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)

# Without cached bytecode, every process that the tests start would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint test bench constraints

demo: .venv/.serve
	$(BIN)/drip demo

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One thread per test process, to avoid oversubscribing the cores.
test: lint
	HF_HUB_ETAG_TIMEOUT=600 $(BIN)/hf download --quiet sentence-transformers/all-MiniLM-L6-v2 --include '*.json' \
		--include '*.txt' --include model.safetensors || echo "The sentence encoder's test will be skipped."
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# DATA is a list of logs. A split.csv in a log's directory is used as its split.
bench: .venv/.dev
	$(BIN)/python benchmarks/peers.py $(DATA)

# Pin the latest releases that resolve together.
constraints: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --all-extras --upgrade --no-header --no-annotate -o constraints.txt

.venv/.serve .venv/.dev: .venv/.%: .venv/pyvenv.cfg pyproject.toml constraints.txt | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --constraints constraints.txt --editable '.[$*]'
	touch $@

# An environment of another Python version is always out of date.
ifneq ($(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())' 2>/dev/null),$(PYTHON_VERSION))
.PHONY: .venv/pyvenv.cfg
endif

.venv/pyvenv.cfg: | $(UV)
	@$(UV) venv --quiet --clear --seed .venv || { \
		echo "Python $(PYTHON_VERSION) is required. Install it with: $(UV) python install $(PYTHON_VERSION)" >&2; exit 1; }

# Run from /, because pyenv's python3 fails in this directory until the version in .python-version is installed.
.uv/bin/uv:
	cd / && python3 -m venv '$(CURDIR)/.uv'
	.uv/bin/pip install --quiet uv
