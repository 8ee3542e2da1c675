# Copy this to .github/workflows/. In `uses`, put the repository and the commit of your stormgauge.
name: stormgauge

on:
  pull_request:
    paths: ["workloads/**", "pinned/**"]

permissions:
  contents: read

jobs:
  gate:
    # A workload can start programs, so pull requests from forks must not run on your runner.
    if: github.event.pull_request.head.repo.full_name == github.repository
    # Use one runner per GPU, because concurrent runs would distort each other's results.
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false

      # The checkout is the merge commit, so its first parent, HEAD^1, is the target branch.
      - uses: OWNER/stormgauge@COMMIT
        with:
          workload: workloads/latency-gate.toml
          base: HEAD^1
          budget: 15m
          signing-key: ${{ secrets.STORMGAUGE_SIGNING_KEY }} # optional

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: stormgauge-${{ github.run_attempt }}
          path: stormgauge-results
