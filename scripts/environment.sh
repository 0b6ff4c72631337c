# Sourced by the other scripts: `use_environment EXTRAS` puts a ready .venv on the PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
  local venv=$root/.venv stamp=$root/.venv/installed-${1:-core} python=${PYTHON:-python3}
  if [ ! -x "$venv/bin/pip" ]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
      echo "rollgrad needs Python 3.11 or later. Name one with PYTHON=python3.11." >&2
      exit 1
    }
    "$python" -m venv "$venv"
  fi
  # The stamp is the pyproject.toml that was installed, so a change installs again.
  if ! cmp -s "$root/pyproject.toml" "$stamp"; then
    echo "Installing into $venv; this takes a few minutes, once." >&2
    "$venv/bin/pip" install --quiet --editable "$root${1:+[$1]}" >&2
    cp "$root/pyproject.toml" "$stamp"
  fi
  export PATH=$venv/bin:$PATH
}
