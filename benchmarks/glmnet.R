# The worker process for glmnet. worker.py documents the protocol.
suppressMessages(library(glmnet))
glmnet.control(fdev = 0, devmax = 1, mxit = 1e4, mxitnr = 1e4)

read_array <- function(directory, name) {
  file <- file.path(directory, name)
  readBin(file, "double", file.size(file) / 8, endian = "little")
}

read_problem <- function(directory) {
  shape <- read_array(directory, "shape")
  X <- if (file.exists(file.path(directory, "indptr"))) {
    sparseMatrix(
      i = read_array(directory, "indices"), p = read_array(directory, "indptr"),
      x = read_array(directory, "X"), dims = shape, index1 = FALSE
    )
  } else {
    matrix(read_array(directory, "X"), shape[1], shape[2])
  }
  list(
    directory = directory, X = X, y = drop(matrix(read_array(directory, "y"), shape[1])),
    fold_ids = read_array(directory, "fold_ids"),
    weights = if (file.exists(file.path(directory, "weights"))) read_array(directory, "weights"),
    offset = if (file.exists(file.path(directory, "offset"))) read_array(directory, "offset"),
    family = if (file.exists(file.path(directory, "family"))) readLines(file.path(directory, "family"))
  )
}

# Fit some rows of a problem of a family other than the Gaussian.
fit_family_path <- function(problem, rows, alphas, l1_ratio, tol, irls_tol) {
  is_all <- isTRUE(rows)
  y <- if (problem$family == "cox") {
    survival::Surv(problem$y[rows, 1] + 1, problem$y[rows, 2])  # glmnet rejects the time 0.
  } else {
    problem$y[rows]
  }
  suppressWarnings(glmnet(
    if (is_all) problem$X else problem$X[rows, ], y, weights = problem$weights[rows],
    offset = problem$offset[rows], alpha = l1_ratio, lambda = alphas, standardize = FALSE,
    family = if (problem$family == "gamma") Gamma("log") else problem$family, cox.ties = "breslow",
    control = list(thresh = tol, maxit = 1e8, epsnr = irls_tol)
  ))
}

# Write a path in the format of FamilyProblem.write_coef.
write_family_coef <- function(path, file) {
  betas <- if (is.list(path$beta)) path$beta else list(path$beta)
  intercepts <- matrix(if (is.null(path$a0)) 0 else path$a0, length(betas), ncol(betas[[1]]))
  blocks <- lapply(seq_along(betas), function(k) rbind(betas[[k]], intercepts[k, ]))
  entries <- summary(as(as(do.call(rbind, blocks), "generalMatrix"), "CsparseMatrix"))
  count <- ncol(intercepts)
  writeBin(c(count, entries$j - 1 + (entries$i - 1) * as.double(count), entries$x), file, endian = "little")
}

problem <- list(directory = "")
requests <- file("stdin", "r")
while (length(line <- readLines(requests, 1))) {
  request <- strsplit(line, "\t")[[1]]
  directory <- request[1]
  task <- request[2]
  l1_ratio <- as.numeric(request[3])
  tol <- as.numeric(request[4])
  setting <- request[5]
  irls_tol <- if (grepl("default", setting)) 1e-6 else tol
  if (problem$directory != directory) problem <- read_problem(directory)
  alphas <- read_array(directory, "alphas")
  fit_path <- function(X, y, weights = NULL) {
    suppressWarnings(glmnet(
      X, y, weights = weights, alpha = l1_ratio, lambda = alphas, standardize = FALSE,
      family = if (is.matrix(y)) "mgaussian" else "gaussian",
      control = list(thresh = tol, maxit = 1e8),
      type.gaussian = if (grepl("covariance", setting)) "covariance" else "naive"
    ))
  }
  # Return the test MSE per alpha of one fold, or the full-data path if fold_id is negative. Other
  # families only predict the fold, which favors glmnet slightly.
  fit_fold <- function(fold_id) {
    if (!is.null(problem$family)) {
      if (fold_id < 0) return(fit_family_path(problem, TRUE, alphas, l1_ratio, tol, irls_tol))
      is_test <- problem$fold_ids == fold_id
      path <- fit_family_path(problem, !is_test, alphas, l1_ratio, tol, irls_tol)
      return(sum(predict(path, problem$X[is_test, ], newoffset = problem$offset[is_test])))
    }
    if (fold_id < 0) return(fit_path(problem$X, problem$y, problem$weights))
    test_mask <- problem$fold_ids == fold_id
    path <- fit_path(problem$X[!test_mask, ], problem$y[!test_mask])
    colMeans((predict(path, problem$X[test_mask, ]) - problem$y[test_mask])^2)
  }
  core_count <- if (grepl("multiprocessing", setting)) parallel::detectCores() else 1
  fold_ids <- if (task == "cv") c(-1, unique(problem$fold_ids)) else -1
  start_time <- Sys.time()
  results <- if (core_count > 1) {
    parallel::mclapply(fold_ids, fit_fold, mc.cores = core_count)
  } else {
    lapply(fold_ids, fit_fold)
  }
  seconds <- as.numeric(Sys.time() - start_time, units = "secs")
  if (is.null(problem$family)) {
    beta <- results[[1]]$beta
    if (is.list(beta)) beta <- do.call(rbind, beta)
    writeBin(as.vector(as.matrix(beta)), file.path(directory, "coef"), endian = "little")
  } else {
    write_family_coef(results[[1]], file.path(directory, "coef"))
  }
  cat(seconds, "\n")
  flush(stdout())
}
