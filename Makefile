PYTHON ?= python3
PREFIX ?= $(HOME)/.local
BIN := .tools/venv/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest -q -n 6 --dist worksteal test_piloop.py
TOOLS := .tools/venv/.installed .tools/pi/.installed

.PHONY: demo tools test soak lint bench install

demo:
	@directory=$$(mktemp -d) && trap 'rm -rf "$$directory"' EXIT && \
	printf '%s\n' '# Demo' '' '- [x] Read the README' '- [ ] Add the retry helper' \
	  '- [ ] Use it in the client' '- [MANUAL] Publish the release' > "$$directory/PLAN.md" && \
	$(PYTHON) piloop.py -C "$$directory" run --check 'test -f PLAN.md' \
	  --pi-bin "$(PYTHON) '$(CURDIR)/fake_pi.py'" && \
	echo && $(PYTHON) piloop.py -C "$$directory" report

tools: $(TOOLS)

test: $(TOOLS)
	$(PYTEST) $(ARGS)

soak: $(TOOLS)
	PILOOP_SEEDS=300 $(PYTEST) $(ARGS)

lint: .tools/venv/.installed
	$(BIN)/ruff check . .ci
	$(BIN)/ruff format --check *.py .ci
	$(BIN)/mypy --strict piloop.py fake_pi.py .ci/bench.py

bench: $(TOOLS) .tools/peer/.installed
	.tools/peer/bin/python .ci/bench.py $(ARGS)

install:
	mkdir -p "$(DESTDIR)$(PREFIX)/bin"
	install -m 755 piloop.py "$(DESTDIR)$(PREFIX)/bin/piloop"

# Without the lock file, an install fails while one of pi's dependencies is being published.
.tools/pi/.installed: .ci/pi/package.json .ci/pi/package-lock.json
	mkdir -p $(@D)
	cp $^ $(@D)
	cd $(@D) && npm ci --loglevel=error --no-fund --no-audit
	touch $@

.tools/venv/.installed: test_piloop.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(@D)
	$(BIN)/python $(PIP_INSTALL) --requirements-from-script test_piloop.py
	touch $@

.tools/peer/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL) piocloop==0.1.6
	touch $@
