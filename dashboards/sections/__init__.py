"""The tables, sentences, commands and charts that several kinds of report share."""
