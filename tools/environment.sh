# Sourced by the scripts beside it: makes .venv on first use and puts it on PATH.
# Usage: use_environment [EXTRA]

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

find_python() {
  local name
  for name in ${PYTHON:-python3 python3.11 python3.12 python3.13 python3.14 python}; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$name"
      return
    fi
  done
  echo "kpad needs Python 3.11 or later; set PYTHON to one" >&2
  return 1
}

use_environment() {
  local extra=${1:-} python
  local stamp=$venv/installed-${extra:-base}
  # The stamp holds what was installed and from where, so a change or a move installs again.
  local wanted="$root $(cksum <"$root/pyproject.toml")"
  if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
    echo "Installing kpad into $venv; this takes a minute or two, once." >&2
    python=$(find_python)
    "$python" -m venv "$venv" >&2
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
      --editable "$root${extra:+[$extra]}" >&2
    echo "$wanted" >"$stamp"
  fi
  export PATH=$venv/bin:$PATH
}
