export PYTHONPATH=.
"${1:-python}" workers.py race
