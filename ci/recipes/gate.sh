#!/usr/bin/env bash
# Runs a workload as it is at a base commit and as it is in the working tree, taking turns, and
# gates the change by the base's limits. It exits as `stormgauge gate` does.
# usage: gate.sh WORKLOAD BASE_COMMIT [FLAG FOR `stormgauge run`]...
# Run it from the top of the repository. The results go to $STORMGAUGE_OUT, or stormgauge-results.
set -euo pipefail
workload=${1:?name the workload} base=${2:?name the base commit}
shift 2
out=${STORMGAUGE_OUT:-stormgauge-results}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/base"
git archive "$base" | tar -x -C "$scratch/base"
if [[ ! -f $scratch/base/$workload ]]; then
  echo "error: $base has no $workload, so there is no baseline; merge the workload first" >&2
  exit 2
fi
# An arm is named after its workload's file.
echo "extend = 'base/$workload'" >"$scratch/baseline.toml"
echo "extend = '$PWD/$workload'" >"$scratch/candidate.toml"

# A server or a judge that the workload starts has no need of the key.
env -u STORMGAUGE_SIGNING_KEY stormgauge run "$scratch"/{baseline,candidate}.toml --out "$out" "$@"
if [[ -n ${STORMGAUGE_SIGNING_KEY:-} ]]; then
  stormgauge sign "$out"/{baseline,candidate} --key-env STORMGAUGE_SIGNING_KEY
fi
# Runs that cannot be compared still get their page, and the gate then says why.
stormgauge compare "$out"/{baseline,candidate} --format html >"$out/comparison.html" || [[ $? == 3 ]]
stormgauge gate "$out/candidate" --baseline "$out/baseline" --junit "$out/junit.xml" --markdown "$out/gate.md"
