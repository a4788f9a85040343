"""The measurements of `make gpu`. They need torch and no engine, and run on a CPU as well."""
