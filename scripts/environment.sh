# Sourced by the other scripts: installs the locked dependencies if needed, and adds them to the PATH.
# PYTHON selects the interpreter (default: .python-version), and VENV the environment's directory.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$root/.venv}

# Prints the path of uv, after installing it into .venv-uv if the PATH has none.
find_uv() {
  if uv --version >/dev/null 2>&1; then
    command -v uv
    return
  fi
  if ! "$root/.venv-uv/bin/uv" --version >/dev/null 2>&1; then
    # Inside the checkout, pyenv would resolve python3 through .python-version, which may not be installed yet.
    (cd / && python3 -m venv --clear "$root/.venv-uv") >&2
    "$root/.venv-uv/bin/python" -m pip install --quiet --quiet uv >&2
  fi
  echo "$root/.venv-uv/bin/uv"
}

# The editable install and the console scripts contain absolute paths, so a moved checkout is outdated too.
expected_checksum=$({ echo "$root" "$venv"; cat "$root"/{requirements.lock,pyproject.toml,.python-version}; } | cksum)
if [ "$(cat "$venv/installed" 2>/dev/null)" != "$expected_checksum" ] || [ ! -x "$venv/bin/python" ]; then
  if [ "$venv" != "$root/.venv" ] && [ ! -e "$venv/pyvenv.cfg" ] && [ -n "$(ls -A "$venv" 2>/dev/null)" ]; then
    echo "VENV=$venv is not a virtual environment; set VENV to a new directory." >&2
    exit 2
  fi
  echo "Installing imgclf and its dependencies into $venv" >&2
  uv=$(set -e; find_uv)
  rm -rf "$venv"
  "$uv" venv --quiet --no-project --python "${PYTHON:-$(cat "$root/.python-version")}" "$venv" >&2
  "$uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" \
    --requirement "$root/requirements.lock" --editable "$root" >&2
  echo "$expected_checksum" > "$venv/installed" # Written last, so an interrupted installation is repeated.
fi
export PATH="$venv/bin:$PATH"
