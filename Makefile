# `make demo` and `make test` each build their environment first. VENV=path puts it elsewhere.
VENV ?= .venv
PYTHON ?= python3
# A file's tests stay on one worker, because they share its models and oracles.
PYTEST_ARGS ?= -n 2 --dist loadfile
BIN = $(abspath $(VENV))/bin
PIP = "$(BIN)/python" -m pip install --quiet --no-compile --constraint constraints.txt
# Modules are compiled when first imported, and kept: most of what pip would compile is never used.
unexport PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX ?= $(abspath $(VENV))/pycache

.PHONY: demo test test-all gpu check check-types check-tests check-site docs site pins

demo: $(VENV)/.has-transformers
	"$(BIN)/python" demo/demo.py

test: $(VENV)/.has-test
	$(MAKE) check

# Also the tests marked slow: more models and layouts, the largest plans, and the longest waits.
test-all: $(VENV)/.has-test
	$(MAKE) check PYTEST_ARGS="--slow $(PYTEST_ARGS)"

# The checks alone, in an environment that is ready.
check:
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/lint-imports"
	$(MAKE) --jobs 2 check-tests check-site check-types

# It fails on a broken link or anchor, on a page that the navigation lacks, and on a docstring that misnames an argument.
check-site:
	NO_MKDOCS_2_WARNING=1 "$(BIN)/mkdocs" build --strict

# At a low priority, it runs while the tests wait for something.
check-types:
	nice -n 19 "$(BIN)/mypy"

check-tests:
	"$(BIN)/python" -m pytest --durations=25 -rfEs $(PYTEST_ARGS)

# It installs nothing from an index, and uses the environment's own torch: VENV's if that exists, or else PYTHON's.
# WHEELS=folder adds the packages that it lacks. GPU_ARGS="recipe plan/lora" chooses cases; "--help" lists them.
GPU_PYTHON = $(if $(wildcard $(BIN)/python),"$(BIN)/python",env -u PYTHONPYCACHEPREFIX $(PYTHON))
GPU_PACKAGES = $(abspath build/gpu-packages)
gpu:
	$(if $(WHEELS),$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target "$(GPU_PACKAGES)" "$(WHEELS)"/*.whl)
	$(if $(WHEELS),PYTHONPATH="$(GPU_PACKAGES)$${PYTHONPATH:+:$$PYTHONPATH}") $(GPU_PYTHON) -m benchmarks.gpu $(GPU_ARGS)

docs: $(VENV)/.has-test
	"$(BIN)/python" -m tuner.config.reference_page docs/config.md

# The manual as a site, in build/site.
site: $(VENV)/.has-docs
	$(MAKE) check-site

# After trying newer releases in the environment, and seeing `make check` pass.
pins:
	{ echo "# The exact versions that are tested. \`make pins\` writes this from the environment."; \
	  "$(BIN)/python" -m pip freeze --exclude-editable | sed 's/+.*//' | grep -viE '^(nvidia|cuda|triton)'; } > constraints.txt

# The pip that comes with Python takes a minute longer.
# torch goes in first and alone, so that a build of it that suits the machine is the one that stays.
$(VENV)/.has-%: pyproject.toml constraints.txt
	test -x "$(BIN)/python" || $(PYTHON) -m venv "$(VENV)"
	$(PIP) pip==25.3
	$(PIP) torch==2.13.0
	$(PIP) --editable ".[$*]"
	$(if $(filter test,$*),$(PIP) --no-deps lm-eval)
	touch "$@"
