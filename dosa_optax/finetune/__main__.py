from dosa_optax.finetune.command import main

if __name__ == "__main__":
    main()
