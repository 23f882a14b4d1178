#!/usr/bin/env bash
# An erasure from request to receipt, with curl alone: erase.sh MODEL CLIENT
# Needs FEDFORGET_URL and FEDFORGET_TOKEN, and a model whose training was recorded.
set -euo pipefail

api() {
    curl --silent --show-error --fail-with-body --header "Authorization: Bearer $FEDFORGET_TOKEN" \
        "$FEDFORGET_URL$1" "${@:2}"
}

body=$(printf '{"model": "%s", "granularity": "client", "clients": ["%s"]}' "$1" "$2")
request=$(api /unlearn-requests --json "$body" --output /dev/null --write-out '%header{location}')

until [[ $(api "$request?wait=30") =~ \"state\":\"(succeeded|failed|cancelled)\" ]]; do :; done

api "$request/checkpoint" --output clean.safetensors
api "$request/report" --output report.json
api "$request/promote" --json '{}' # refused unless the verdict is "passed"
api "$request/purge" --json '{}' --output /dev/null
api "$request/receipt" --output receipt.json
api /signing-key --output key.pem
