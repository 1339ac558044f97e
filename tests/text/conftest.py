from support.tokenizing import gpt2_folder, pieces, smol, smol_folder

__all__ = ["gpt2_folder", "pieces", "smol", "smol_folder"]
