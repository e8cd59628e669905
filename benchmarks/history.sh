#!/usr/bin/env bash
# Moves asv's results between .asv/results and their own branch, without checking that branch out.
#   history.sh fetch|push REMOTE BRANCH
set -euo pipefail
cd "$(dirname "$0")/.."
action=$1 remote=$2 branch=$3
results=.asv/results
mkdir -p $results

recorded=$(git ls-remote "$remote" "refs/heads/$branch" | cut -f1)
if [[ $recorded ]]; then
    git fetch --quiet "$remote" "refs/heads/$branch"
fi

export GIT_INDEX_FILE=$PWD/.asv/index
git read-tree "${recorded:---empty}"

if [[ $action == fetch ]]; then
    # Files that are here already may hold measurements that are not recorded yet.
    git --work-tree=$results ls-files -z --deleted |
        git --work-tree=$results checkout-index -z --stdin
else
    git --work-tree=$results add --ignore-removal --force .
    tree=$(git write-tree)
    if [[ $recorded && $tree == $(git rev-parse "$recorded^{tree}") ]]; then
        echo "Nothing new to record."
        exit
    fi
    message="Record benchmarks up to $(git rev-parse --short HEAD)"
    commit=$(git commit-tree "$tree" ${recorded:+-p "$recorded"} -m "$message")
    git push "$remote" "$commit:refs/heads/$branch"
fi
