# Each target sets up what it needs, in .venv. Use `make CUDA=cu12 ...` with a driver older than 580.
PYTHON ?= python3
CUDA ?= cu13
VENV ?= .venv
# What the tests of numbakern.torch and of whole models run on. `make TORCH= test` leaves them out.
# PyPI's build of it needs CUDA 13.
TORCH ?= $(if $(filter cu13,$(CUDA)),torch==2.13.0)
TRANSFORMERS ?= transformers>=5.17,<6
BIN := $(VENV)/bin

.PHONY: demo docs test test-all test-gpu test-properties sanitize install-check toolchain-check asv snapshot lint format clean

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(CUDA),dev]"
	touch $@

$(VENV)/.tested-with: $(VENV)/.installed
	$(if $(TORCH),$(BIN)/python -m pip install --quiet "$(TORCH)" "$(TRANSFORMERS)" && touch $@)

demo: $(VENV)/.installed
	$(BIN)/numbakern demo

# The kernels run on the emulator, and on the GPU too where there is one.
test: $(VENV)/.tested-with
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist loadfile

test-all: $(VENV)/.tested-with
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto -m ""

test-gpu: $(VENV)/.tested-with
	$(BIN)/python -m pytest -q -n auto -m gpu

# Ten times the examples of each property test, on the GPU.
test-properties: $(VENV)/.installed
	$(BIN)/python -m pytest -q -n auto -m "gpu and hypothesis" --hypothesis-profile=long

# compute-sanitizer comes with the CUDA toolkit. TOOL may also be racecheck or synccheck.
TOOL ?= memcheck
sanitize: $(VENV)/.installed
	compute-sanitizer --tool $(TOOL) --error-exitcode 1 --report-api-errors no --kernel-name regex=^nk_ \
		$(BIN)/python -m pytest -q -m "gpu and not exhaustive" -k cuda

# Installs $(1) in a temporary folder outside the checkout, and runs the demo on that copy.
define demo_from
	site=$$(mktemp -d) && trap 'rm -rf "$$site"' EXIT && \
	$(BIN)/python -m pip install --quiet --no-deps --target "$$site" $(1) && cd "$$site" && test -f numbakern/py.typed && \
	"$(abspath $(BIN))/python" -c 'import numbakern, os; assert os.path.samefile(numbakern.__path__[0], "numbakern")' && \
	"$(abspath $(BIN))/python" -m numbakern demo --size 256
endef

# From the wheel of the working tree, and from a git URL of the last commit. That is copied to a new repository, because
# pip hangs on a shallow clone, such as GitHub's runners make.
install-check: $(VENV)/.installed
	rm -rf build/install-check
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build/install-check .
	$(call demo_from,build/install-check/*.whl)
	git init --quiet build/install-check/repo
	git archive HEAD | tar -x -C build/install-check/repo
	cd build/install-check/repo && git add --all && \
		git -c user.name=CI -c user.email=ci@invalid -c commit.gpgsign=false commit --quiet --no-verify --message Copy
	$(call demo_from,"git+file://$(CURDIR)/build/install-check/repo")

# Compiles kernels from the wheel, with nothing but its own dependencies. Its arguments are a Python, the extra, uv's
# resolution, and the oldest NumPy to accept. Only requirements read from pyproject.toml itself count as direct.
define compile_with
	rm -rf build/toolchain
	"$(1)" -m venv --without-pip build/toolchain
	$(BIN)/uv pip install --quiet --python build/toolchain --resolution $(3) --requirement pyproject.toml --extra $(2) \
		build/install-check/*.whl
	build/toolchain/bin/python -I .ci/compile_check.py $(2) $(4)
	rm -rf build/toolchain
endef

# The newest versions, which include NumPy 2.5, and then the lowest that pyproject.toml allows with each extra.
toolchain-check: install-check
	$(call compile_with,$$(.ci/newer-python),cu13,highest,2.5.0)
	$(call compile_with,$(PYTHON),cu12,lowest-direct,2.2.0)
	$(call compile_with,$(PYTHON),cu13,lowest-direct,2.2.0)

# The whole asv suite, or with BENCH=regex a part, in this environment and not saved. asv describes the machine in HOME.
asv: $(VENV)/.installed
	mkdir -p .asv/home
	HOME=$(CURDIR)/.asv/home $(BIN)/python -m asv machine --yes > /dev/null
	NUMBAKERN_CACHE_DIR=$$($(BIN)/python -c 'from numbakern.base import files; print(files.cache_directory().resolve())') \
		HOME=$(CURDIR)/.asv/home ASV_PYTHONPATH=$(CURDIR) OPENBLAS_NUM_THREADS=1 $(BIN)/python -m asv run \
		--environment existing:same --quick --dry-run --show-stderr --bench '$(BENCH)'

# Each kernel's plans and cubin hashes, with no GPU. docs/snapshot.md says how to compare two.
SNAPSHOT ?= build/snapshot.json
snapshot: $(VENV)/.installed
	$(BIN)/python -m tools.snapshot take $(SNAPSHOT) --jobs $$(getconf _NPROCESSORS_ONLN)

# The site, in build/docs. A broken link or a page that no table of contents names is an error.
docs: $(VENV)/.installed
	$(BIN)/python -m sphinx --quiet --fail-on-warning --keep-going docs build/docs

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf $(VENV) build dist .asv .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
