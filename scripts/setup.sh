# Sourced by the other scripts: `set_up EXTRAS` makes the environment if needed, installs neurocl, and activates it.
#
#   PYTHON          The interpreter that makes the environment; python3 by default.
#   NEUROCL_VENV    Where the environment lies; .venv by default.
#   NEUROCL_TORCH   Another torch than the tested one: pip's arguments for torch and torchvision, or the word
#                   `installed` for the pair that $PYTHON already has.

installed_torch() {
    "$1" -c 'from importlib.metadata import version
for name in ("torch", "torchvision"):
    print(f"{name}=={version(name)}")'
}

# Further arguments are constraints files, which overrule the tested versions.
set_up() {
    local extras="$1" venv="${NEUROCL_VENV:-.venv}" torch="${NEUROCL_TORCH:-}"
    local python="$venv/bin/python" stamp="$venv/installed-$1" files=("${@:2}" constraints/tested.txt)
    local wanted chosen="" options=()
    [ "$torch" != installed ] || options=(--system-site-packages)
    [ -x "$python" ] || "${PYTHON:-python3}" -m venv "${options[@]}" "$venv"
    wanted=$(cat pyproject.toml "${files[@]}")
    if [ "$wanted" != "$(cat "$stamp" 2>/dev/null)" ] || { [ -n "$torch" ] && [ "$torch" != "$(cat "$venv/torch-choice" 2>/dev/null)" ]; }; then
        echo "Installing neurocl[$extras] into $venv; the first time takes a few minutes."
        if [ -n "$torch" ] && [ "$torch" != installed ]; then
            # shellcheck disable=SC2086
            "$python" -m pip install --quiet $torch
        fi
        # A torch that was once chosen stays, also when a later call does not name it.
        if [ -n "$torch" ] || [ -e "$venv/torch-choice" ]; then
            chosen=$(installed_torch "$python" 2>/dev/null) || {
                echo "error: $venv does not see both torch and torchvision. Name both in NEUROCL_TORCH. For" \
                    "'installed', remove $venv and set PYTHON to an interpreter that has them and is not a venv's." >&2
                return 1
            }
            [ -z "$torch" ] || echo "$torch" >"$venv/torch-choice"
        fi
        # The first line about a package decides.
        { echo "$chosen"; cat "${files[@]}"; } | awk -F== 'NF == 2 && !seen[$1]++' >"$venv/constraints.txt"
        "$python" -m pip install --quiet --constraint "$venv/constraints.txt" --editable ".[$extras]" || return 1
        echo "$wanted" >"$stamp"
    fi
    PATH="$(cd "$venv/bin" && pwd):$PATH"
    export PATH
}
