# Sourced by demo.sh and test.sh: makes .venv if needed, installs the given extras, and activates it.

set_up() {
    local extras="$1" stamp=".venv/installed-$1"
    [ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
    if ! cmp -s pyproject.toml "$stamp"; then
        echo "Installing neurocl[$extras] into .venv; the first time takes a few minutes."
        # A pair that is known to import together.
        .venv/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 --editable ".[$extras]"
        cp pyproject.toml "$stamp"
    fi
    export PATH="$PWD/.venv/bin:$PATH"
}
