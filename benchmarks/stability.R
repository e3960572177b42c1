# Print glmnet's time in seconds for stability selection on 500 subsamples of half the rows.
# Both pmax and dfmax can truncate the path, so the faster of the two is reported.
suppressMessages(library(glmnet))
arguments <- commandArgs(TRUE)
directory <- arguments[1]
l1_ratio <- as.numeric(arguments[2])
read_array <- function(name) {
  file <- file.path(directory, name)
  readBin(file, "double", file.size(file) / 8, endian = "little")
}
y <- read_array("y")
X <- matrix(read_array("X"), length(y))
max_features <- length(y) %/% 4

time_selection <- function(...) {
  selection_counts <- numeric(ncol(X))
  system.time(for (subsample in 1:500) {
    rows <- sample(length(y), length(y) %/% 2)
    path <- suppressWarnings(
      glmnet(X[rows, ], y[rows], alpha = l1_ratio, standardize = FALSE, ...)
    )
    selected <- head(unique(path$beta@i), max_features) + 1
    selection_counts[selected] <- selection_counts[selected] + 1
  })[["elapsed"]]
}
cat(min(time_selection(pmax = max_features), time_selection(dfmax = max_features)))
