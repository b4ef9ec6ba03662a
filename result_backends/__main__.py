from result_backends.cli import main

if __name__ == "__main__":
    main(prog_name="result-backends")
