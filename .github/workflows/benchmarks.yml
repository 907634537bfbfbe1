name: Benchmarks

# Never on pull_request: that would run a stranger's code on our own machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: gpu

jobs:
  asv:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 180
    permissions:
      contents: write
    env:
      MACHINE: gpu-runner
      RESULTS: benchmark-results
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: |
          python -m venv .venv
          .venv/bin/pip install -e '.[cu13,dev]'
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - name: Test on the GPU
        run: |
          NUMBAKERN_BACKEND=cuda python -c 'import numbakern as nk; nk.zeros(1)'  # with no GPU, all would be skipped
          numbakern bench --compile-only
          pytest -m 'gpu and not exhaustive'
      - name: Describe the machine
        run: asv machine --yes --machine "$MACHINE" --cpu "$(nvidia-smi --query-gpu=name --format=csv,noheader --id=0)"

      - name: Compare with main
        if: github.ref != 'refs/heads/main'
        run: asv continuous --machine "$MACHINE" --factor 1.1 --show-stderr origin/main HEAD

      - name: Fetch the history
        if: github.ref == 'refs/heads/main'
        run: |
          git worktree prune
          if git rev-parse --verify --quiet "origin/$RESULTS"; then
            git worktree add --detach .asv/history "origin/$RESULTS"
            cp -r .asv/history/results .asv/results
          else
            git worktree add --detach .asv/history "$(git -c user.name=CI -c user.email=ci@invalid commit-tree -m 'Start the history' "$(git mktree < /dev/null)")"
          fi
      - name: Record this commit
        id: record
        if: github.ref == 'refs/heads/main'
        run: asv run --machine "$MACHINE" --show-stderr 'HEAD^!'
      - name: Publish
        if: ${{ !cancelled() && steps.record.outcome != 'skipped' }}
        run: |
          asv publish --html-dir .asv/history/docs
          cp -r .asv/results .asv/history/
          cd .asv/history
          touch docs/.nojekyll
          git add --all
          git -c user.name=CI -c user.email=ci@invalid commit -m "Record $GITHUB_SHA"
          git push origin "HEAD:refs/heads/$RESULTS"
