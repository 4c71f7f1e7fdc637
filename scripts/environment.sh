# Sourced by the other scripts, from the project's root.

# Creates .venv, installs the project with the extras $1 at the pinned versions, and activates it.
prepare_environment() {
    if [ ! -x .venv/bin/python ]; then
        local python=${PYTHON:-python3}
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "error: Python 3.11 or 3.12 is needed; select one with PYTHON=python3.12." >&2
            exit 1
        fi
        "$python" -m venv .venv
    fi
    echo "Installing into .venv ..." >&2
    .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$1]"
    export PATH="$PWD/.venv/bin:$PATH"
}
